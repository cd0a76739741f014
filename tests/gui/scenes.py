"""Made-up recordings of any size whose every figure is known, for the window's tests and benchmarks."""

import numpy as np

from recorder.format import Frame
from recorder.format.allocator import STATE_INTERVAL, Action
from recorder.storage.rows import joined, unknown_rows
from tests.support.synthetic import BEGAN, STEP_SECONDS, Synthetic

MIB = 1 << 20
BASE = 0x7F00_0000_0000
BLOCKS_PER_SEGMENT = 200
SLOT = 64 << 10
CHURN = 256
"""A trace allocates this many blocks and frees them again, over and over."""


def add_samples(made, steps, device="cuda:0", count=60):
    """Deep samples at widening intervals, with 200 holders of which one grows."""
    for sample, step in enumerate(np.unique(np.geomspace(1, steps, count).astype(int)).tolist()):
        key = {"process": 0, "sample": sample}
        when = {"step": step, "time": BEGAN + (step + 0.6) * STEP_SECONDS}
        made.batch.add(
            "samples",
            [{**key, **when, "trigger": "step", "complete": 1, "nodes": step, "saved_bytes": step * 64}],
        )
        sizes = {"parameter": 256 * MIB, "gradient": 256 * MIB, "optimizer": 512 * MIB, "activation": 0}
        made.batch.add("usage", [{**key, **when, **sizes, "device": device, "other": step * 512}])
        holders = [
            ("global kept", step * 512, step),
            *((f"global layer{n}", 5 * MIB, None) for n in range(199)),
        ]
        made.batch.add(
            "holders",
            [
                {
                    **key,
                    "holder": number,
                    "path": path,
                    "name": path,
                    "type": "list",
                    "origin": "user",
                    "device": device,
                }
                | {
                    "retained_bytes": size,
                    "tensor_bytes": size,
                    "items": items,
                    "python_bytes": 100,
                    "oldest_step": 0,
                }
                for number, (path, size, items) in enumerate(holders)
            ],
        )


def write_steps(path, steps, spike=None):
    with Synthetic(path) as made:
        made.add_process(0)
        for first in range(1, steps + 1, 200_000):
            made.add_steps(first, min(first + 200_000, steps + 1), cuda=True, spike=spike)
            made.commit()
        add_samples(made, steps)
        made.batch.add("endings", [{"process": 0, "time": BEGAN + (steps + 1) * STEP_SECONDS, "how": "exit"}])
    return path


def write_trace(path, blocks, events):
    """A GPU with `blocks` lasting blocks in every other slot, and `events` that come and go in between."""
    random = np.random.default_rng(0)
    with Synthetic(path) as made:
        made.add_process(0)
        device = made.batch.text("cuda:0")
        frames = [Frame("model.py", 10 + n, f"layer{n}", True) for n in range(100)]
        stacks = np.array([made.batch.stack((frame, Frame("train.py", 5, "main", True))) for frame in frames])

        def rows(action, address, size):
            new = unknown_rows("allocator_events", len(address))
            new["process"], new["device"], new["stream"], new["kind"] = 0, device, 0, 0
            new["action"], new["address"], new["size"], new["requested"] = action, address, size, size
            new["stack"] = stacks[address // SLOT * 7 % 97]
            return new

        segment_size = 2 * BLOCKS_PER_SEGMENT * SLOT
        segments = BASE + np.arange(-(-blocks // BLOCKS_PER_SEGMENT)) * segment_size
        lasting = BASE + np.arange(blocks) * 2 * SLOT
        state = [
            rows(Action.SEGMENT, segments, segment_size),
            rows(Action.BLOCK, lasting, random.integers(1, 129, blocks) * 512),
        ]
        cycles = -(-max(STATE_INTERVAL, 2 * (blocks + len(segments))) // (2 * CHURN))
        done = 0
        while done < events:
            opening = rows(Action.RESTATE if done else Action.BEGIN, np.zeros(1, int), 0)
            slots = (random.integers(0, blocks, (cycles, 1)) + np.arange(CHURN)) % blocks
            sizes = random.integers(1, 129, (cycles, CHURN)) * 512
            actions = np.tile(np.repeat([Action.ALLOC, Action.FREE], CHURN), cycles)
            address, size = (np.hstack([v, v[:, ::-1]]).ravel() for v in (lasting[slots] + SLOT, sizes))
            part = rows(actions, address, size)[: events - done]
            number = done + np.arange(len(part))
            part["step"], part["time"] = (
                number // (2 * CHURN),
                BEGAN + (number / (2 * CHURN) * STEP_SECONDS).round(6),
            )
            made.batch.extend("allocator_events", joined("allocator_events", [opening, *state, part]))
            made.commit()
            done += len(part)
        made.add_steps(1, events // (2 * CHURN) + 2, cuda=True)
    return path
