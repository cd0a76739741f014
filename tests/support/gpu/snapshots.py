"""Snapshots in PyTorch's layout, made by the allocator model, and what was true at each of their events."""

import pickle
import random
from contextlib import suppress

import numpy as np

from memviewer.store.snapshots import build_run, import_snapshot
from memviewer.store.snapshots.reader.flatten import flatten
from recorder.format.caching import MIB, Settings
from tests.support.gpu.modelled_device import Device


def device(settings="", ring=10**9, **keywords):
    return Device(Settings.parse(settings), ring, **keywords)


def dump(gpu):
    return {
        "segments": gpu.segments(),
        "device_traces": [gpu.take_trace()],
        "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": gpu.model.settings.text},
    }


def churn(gpu, seed, count, after_each=lambda: None):
    """Allocations of all size classes on two streams, frees of which some wait, and cache releases."""
    dice, live, waiting = random.Random(seed), [], []
    for _ in range(count):
        roll = dice.random()
        if roll < 0.02:
            gpu.model.empty_cache()
        elif roll < 0.1 and waiting:
            gpu.complete(waiting.pop(0))
        elif roll < 0.3 + len(live) / 150 and live:
            address, waits = live.pop(dice.randrange(len(live))), dice.random() < 0.1
            gpu.free(address, wait=waits)
            waiting += [address] * waits
        else:
            gpu.stream = 0 if dice.random() < 0.8 else 0x5500
            with suppress(RuntimeError):
                live.append(gpu.allocate(dice.randint(1, dice.choice([2000, MIB, 9 * MIB, 60 * MIB]))))
        after_each()
    return gpu


def blocks_of(segments):
    """Of a dump: the address, size and whether it is free, of each block."""
    return [(b["address"], b["size"], b["state"] == "inactive") for s in segments for b in s["blocks"]]


def blocks_in(state):
    return [
        (address, size, kind == 0)
        for address, size, kind in state.blocks[["address", "size", "state"]].tolist()
    ]


def as_run(snapshot):
    """As `import_snapshot`, without the file and the process that reads it."""
    flat = flatten(snapshot)
    columns = {name: np.array(values, np.int64) for name, values in flat.columns.items()}
    return build_run("snapshot", flat.facts, list(flat.texts), columns)


def imported(folder, content):
    path = folder / "snapshot.pickle"
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return import_snapshot(path)
