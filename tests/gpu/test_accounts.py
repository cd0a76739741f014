"""One training program on two devices. Our figures are compared with torch's own and with the driver's."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from memviewer.analysis.allocator.ledger import ledger_series
from memviewer.store import open_run
from tests.support.gpu import MIB, gpu_environment, record_on_gpu, run_on_gpu, torch_is_at_least
from tests.support.gpu.emulator import CONTEXT, DRIVERS_OWN
from tests.support.gpu.neighbours import neighbour
from tests.support.gpu.programs import PRELUDE

pytestmark = pytest.mark.emulated

STEPS, SLOW_STEPS = 60, 20
DIRECT, NEIGHBOUR, PRIVATE, PINNED = 48 * MIB, 100 * MIB, 40 * MIB, 8 * MIB

# The third device is visible and never used. Steps after the first 20 follow each other at full speed.
# The ledger drops a reading from while the allocator grew, so the waits follow the largest batch.
TRAINING = """
    def train(reset_peaks=False, recorded=False):
        first, second = torch.nn.Linear(512, 1024).to("cuda:0"), torch.nn.Linear(1024, 64).to("cuda:1")
        optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
        pinned = torch.empty(8 * MIB, dtype=torch.uint8, pin_memory=True)
        take_outside(48)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            block(40)
        for step in range(60):
            batch = torch.randn(300 + step * 1237 % 9000, 512, device="cuda:0")
            optimizer.zero_grad()
            second(first(batch).relu().to("cuda:1")).square().mean().backward()
            if step % 17 == 16:
                torch.cuda.empty_cache()
            optimizer.step()
            stats = [torch.cuda.memory_stats(d) | {"free": torch.cuda.mem_get_info(d)[0]} for d in (0, 1)]
            print(json.dumps(stats), flush=True)
            if reset_peaks:
                torch.cuda.reset_peak_memory_stats(0), torch.cuda.reset_peak_memory_stats(1)
            if recorded and step < 20:
                wait_for_nvml(2) if 8 <= step < 15 else time.sleep(0.02)
        return pool, pinned, optimizer
"""
RECORDED = """
    kept = train(recorded=True)
"""
# Forked before CUDA starts, so that two runs pay for one import.
PLAIN = """
    import torch._dynamo
    for reset_peaks in (False, True):
        if os.fork() == 0:
            train(reset_peaks)
            os._exit(0)
        assert os.wait()[1] == 0
"""


def statistics_in(output):
    """For each step, those of each device."""
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module", params=["", "expandable_segments:True"], ids=["default", "expandable"])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accounts")
    env = gpu_environment(devices=3) | {"PYTORCH_CUDA_ALLOC_CONF": request.param}
    with neighbour(env, NEIGHBOUR, device=1):
        plain = run_on_gpu(folder, PRELUDE + TRAINING + PLAIN, env=env).stdout
        recording = record_on_gpu(folder, PRELUDE + TRAINING + RECORDED, env=env)
    untouched, reset = statistics_in(plain)[:STEPS], statistics_in(plain)[STEPS:]
    with open_run(str(recording.path)) as run:
        yield SimpleNamespace(
            recording=recording, run=run, untouched=untouched, reset=reset, expandable=bool(request.param)
        )


def rows_at_step_ends(run, index):
    """By the number of steps done. Rows from the timer follow that of the step's end."""
    rows = run.table("device_steps")
    rows = rows[[run.text(device) == f"cuda:{index}" for device in rows["device"]]]
    return {int(row["step"]): row for row in rows[::-1]}


def test_the_programs_statistics_are_the_same_with_and_without_recording(runs):
    assert len(runs.untouched) == STEPS
    for ours, theirs in zip(statistics_in(runs.recording.done.stdout), runs.untouched, strict=True):
        assert ours == theirs


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([0], id="first"),
        pytest.param(range(1, SLOW_STEPS), id="slow"),
        pytest.param(range(SLOW_STEPS, STEPS), id="fast"),
    ],
)
@pytest.mark.parametrize("index", [0, 1])
def test_allocated_reserved_and_peak_bytes_are_torchs_own_at_every_step(runs, index, steps):
    columns = {
        "requested_bytes": "requested_bytes.all.current",
        "allocated_bytes": "allocated_bytes.all.current",
        "reserved_bytes": "reserved_bytes.all.current",
        "peak_bytes": "allocated_bytes.all.peak",
        "peak_reserved_bytes": "reserved_bytes.all.peak",
    }
    rows = rows_at_step_ends(runs.run, index)
    assert [step for step in steps if step + 1 not in rows] == []
    for step in steps:
        row, truth = rows[step + 1], runs.reset[step][index]
        assert {name: row[name] for name in columns} == {name: truth[key] for name, key in columns.items()}, (
            step
        )
        assert row["peak_exact"]


@pytest.mark.parametrize(("index", "outside", "others"), [(0, DIRECT, 0), (1, 0, NEIGHBOUR)])
def test_the_ledger_matches_what_the_driver_handed_out(runs, index, outside, others):
    series = ledger_series(runs.run, 0, f"cuda:{index}")
    steps, rows = np.unique(series.step, return_index=True)
    rows = rows[steps > 9]  # the first reading of NVML that the program waited for
    parts = {name: values[rows] for name, values in series.parts.items()}
    assert len(rows) == STEPS - 9
    assert set(parts["outside"]) == {CONTEXT + outside}
    assert set(parts["others"]) == {DRIVERS_OWN + others}
    assert parts["free"].tolist() == [runs.untouched[n - 1][index]["free"] for n in series.step[rows]]
    assert set(np.nansum(list(parts.values()), axis=0)) == {2048 * MIB + DRIVERS_OWN}
    assert np.isnan(parts["stranded"]).all() == runs.expandable


def test_the_report_gives_each_used_device_with_its_private_pools_and_the_pinned_memory(runs):
    report, last = runs.recording.report, runs.untouched[-1]
    assert [device["name"] for device in report["devices"]] == ["cuda:0", "cuda:1"]
    assert [device["ledger"]["private"] for device in report["devices"]] == [PRIVATE, 0]
    pinned = runs.run.table("pinned_steps")["reserved_bytes"][-1:].tolist()
    assert pinned == ([PINNED] if torch_is_at_least("2.7") else [])
    peaks = {(peak["device"], peak["measure"]): peak["bytes"] for peak in report["peaks"]}
    for index, device in enumerate(report["devices"]):
        assert device["reserved_bytes"] == last[index]["reserved_bytes.all.current"]
        for measure in ("allocated", "reserved"):
            assert peaks[device["name"], measure] == last[index][f"{measure}_bytes.all.peak"]
    assert not runs.recording.leaks
    assert not [gap for gap in report["gaps"] if gap["probe"].startswith(("cuda", "nvml"))]
