"""Programs that drive the stand-in allocator directly."""

import json

import numpy as np
import pytest

from memviewer.analysis.cuda.ledger import ledger_series
from memviewer.store import open_run
from memviewer.store.allocator import PENDING, allocator_of
from tests.support.cli import python, report, write_script
from tests.support.gpu.old import MIB, TORCH, gpu_environment, record_on_gpu

PRELUDE = """
    import json, threading, time, stand_in, torch
    from recorder import Recorder, export_snapshot
    from stand_in import gpu
    MIB = 1 << 20
    memory = torch.cuda.memory
"""

STEPS = """
    stand_in.start(tensors=False)
    peaks = []
    with Recorder() as recorder:
        gpu.pinned = 8 * MIB
        gpu.free(gpu.allocate(30 * MIB, private=(0, 1)))
        for step, size in enumerate([50, 90, 20, 30, 70, 10, 40, 12, 14, 16]):
            gpu.free(gpu.allocate(size * MIB))
            if step == 4:
                torch.cuda.reset_peak_memory_stats(0)
            if step == 5:
                gpu.free(waiting := gpu.allocate(4 * MIB), wait=True)
            if step == 6:
                gpu.complete(waiting)
                try:
                    gpu.allocate(1000 * MIB + 1)
                except torch.cuda.OutOfMemoryError:
                    pass
            time.sleep(0.011)
            recorder.step()
            peaks.append(torch.cuda.max_memory_allocated(0) // MIB)
    print(json.dumps([peaks, torch.cuda.max_memory_allocated(0) // MIB, gpu.recording]))
"""


@pytest.fixture(scope="module", params=["torch 2.13", "torch 2.1 with expandable segments"])
def steps(request, tmp_path_factory):
    old = "2.1 " in request.param
    if not old and TORCH < (2, 11):
        pytest.skip("needs a newer torch")
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if old else {}
    folder = tmp_path_factory.mktemp("steps")
    recording = record_on_gpu(folder, PRELUDE + STEPS, options=["--trace-steps", "5:8"], old=old, env=env)
    with open_run(str(recording.path)) as run:
        yield recording, run, old


def test_peaks_are_true_per_step_and_the_programs_own_are_unchanged(steps):
    recording, run, _ = steps
    assert json.loads(recording.done.stdout) == [[50, 90, 90, 90, 0, 10, 40, 40, 40, 40], 40, False]
    rows = run.table("device_steps")
    rows = rows[np.unique(rows["step"], return_index=True)[1]][-10:]
    assert (rows["peak_bytes"] // MIB).tolist() == [50, 90, 20, 30, 70, 10, 40, 12, 14, 16]
    assert rows["peak_exact"].all()


def test_only_the_steps_that_were_asked_for_are_traced(steps):
    recording, run, _ = steps
    allocator = allocator_of(run, 0, "cuda:0")
    events = allocator.trace.events(0, allocator.trace.length)
    allocations = events[events["action"] == 1]
    assert allocations[["step", "size"]].tolist() == [
        (5, 10 * MIB),
        (5, 4 * MIB),
        (6, 40 * MIB),
        (7, 12 * MIB),
    ]
    assert run.stack(allocations["stack"][0])[0].line == recording.line("gpu.allocate(size * MIB)")
    assert len(allocator.trace.windows) == 1
    assert PENDING in allocator.at_event(allocator.trace.event_at("step", 5)).blocks["state"]


def test_a_caught_oom_is_captured_with_its_request_and_event(steps):
    recording, run, _ = steps
    (oom,), (row,) = recording.report["ooms"], run.table("ooms")
    assert (oom["requested_bytes"], oom["cause"], recording.report["ended"]) == (
        1000 * MIB + 512,
        "request",
        "exit",
    )
    assert allocator_of(run, 0, "cuda:0").trace.events(row["event"], row["event"] + 1)["action"] == [9]
    assert any("caught the error" in finding["summary"] for finding in recording.findings)


def test_private_pools_and_pinned_memory_are_shown_and_the_unused_device_is_not(steps):
    recording, run, old = steps
    parts = ledger_series(run, 0, "cuda:0").parts
    assert parts["private"][-1] == (40 if old else 30) * MIB
    assert np.isnan(parts["stranded"][-1]) == old
    assert run.table("pinned_steps")["reserved_bytes"].tolist() == ([] if old else [8 * MIB])
    assert [device["name"] for device in recording.report["devices"]] == ["cuda:0"]


OWN_HISTORY = """
    stand_in.start(tensors=False)
    with Recorder() as recorder:
        gpu.allocate(MIB)
        recorder.step()
        memory._record_memory_history(max_entries=500)
        for step in range(20):
            gpu.allocate(512 * (step + 1))
            recorder.step()
    sizes = [event["size"] for event in memory._snapshot()["device_traces"][0]]
    print(json.dumps([sizes, gpu.recording, gpu._ring.maxlen]))
"""


def test_the_programs_own_history_is_left_intact(tmp_path):
    recording = record_on_gpu(tmp_path, PRELUDE + OWN_HISTORY)
    assert json.loads(recording.done.stdout) == [[512 * (step + 1) for step in range(20)], True, 500]
    assert any("records CUDA memory history" in gap["reason"] for gap in recording.report["gaps"])
    assert recording.report["devices"][0]["allocated_bytes"] == MIB + 512 * 210


def test_cuda_is_not_started_for_a_program_that_does_not_start_it(tmp_path):
    script = """
    with Recorder() as recorder:
        for step in range(5):
            recorder.step()
            time.sleep(0.1)
        recorder.snapshot()
    print(stand_in.calls.initialized, torch.cuda.is_initialized())
    """
    recording = record_on_gpu(tmp_path, PRELUDE + script)
    assert (recording.done.stdout, recording.report["devices"]) == ("False False\n", [])


OUTSIDE = """
    stand_in.start(tensors=False)
    gpu.allocate(MIB)
    with Recorder() as recorder:
        for step in range(16):
            recorder.step()
            gpu.take_outside(16 * MIB)
            gpu.wait_for_nvml()
    gpu.others = gpu.capacity - gpu.outside - 10 * MIB
    gpu.allocate(20 * MIB)
"""


def test_growth_outside_the_allocator_is_a_leak_and_a_larger_neighbour_takes_the_blame_for_the_oom(tmp_path):
    recording = record_on_gpu(tmp_path, PRELUDE + OUTSIDE, capacity=2000 * MIB, others=MIB, code=1)
    (leak,) = recording.leaks
    assert (leak["kind"], leak["device"]) == ("native", "cuda:0")
    assert leak["bytes_per_step"] == pytest.approx(16 * MIB, rel=0.25)
    assert recording.report["ooms"][0]["cause"] == "other-process"


def test_the_async_backend_without_nvml_gives_unknowns_and_an_oom_from_its_message(tmp_path):
    script = """
    stand_in.start(tensors=False)
    gpu.allocate(200 * MIB)
    with Recorder() as recorder:
        recorder.step()
    gpu.allocate(100 * MIB)
    """
    recording = record_on_gpu(tmp_path, PRELUDE + script, backend="cudaMallocAsync", nvml="missing", code=1)
    (device,) = recording.report["devices"]
    assert (device["allocated_bytes"], device["segments"], device["largest_free_block_bytes"]) == (
        200 * MIB,
        None,
        None,
    )
    assert {gap["probe"] for gap in recording.report["gaps"]} >= {"cuda blocks", "nvml"}
    with open_run(str(recording.path)) as run:
        parts = ledger_series(run, 0, "cuda:0").parts
    assert all(np.isnan(parts[key][-1]) for key in ("rounding", "stranded", "outside", "others", "free"))
    assert any(f["kind"] == "oom" and "100 MiB failed" in f["summary"] for f in recording.findings)


LATE = """
    stand_in.start(tensors=False)
    gpu.free(gpu.allocate(90 * MIB))
    gpu.allocate(30 * MIB)
    export_snapshot("now.h5")
    before = [torch._C._cuda_memoryStats, torch._C._cuda_record_memory_history]
    busy = True

    def allocate_all_the_time():
        while busy:
            gpu.free(gpu.allocate(2 * MIB))
            time.sleep(0.0001)

    with Recorder("run.h5") as recorder:
        (thread := threading.Thread(target=allocate_all_the_time)).start()
        for step in range(5):
            time.sleep(0.05)
            recorder.step()
        busy = False
        thread.join()
    assert torch.cuda.max_memory_allocated(0) == 90 * MIB and not gpu.recording
    torch.cuda.reset_peak_memory_stats(0)
    assert before == [torch._C._cuda_memoryStats, torch._C._cuda_record_memory_history]
"""


def test_a_late_recorder_marks_its_first_peak_keeps_up_with_threads_and_leaves_nothing_behind(tmp_path):
    python(write_script(tmp_path, PRELUDE + LATE), cwd=tmp_path, env=gpu_environment(tmp_path))
    assert report(tmp_path / "now.h5")["devices"][0]["largest_free_block_bytes"] == 60 * MIB
    with open_run(str(tmp_path / "run.h5")) as run:
        rows, trace = run.table("device_steps"), allocator_of(run, 0, "cuda:0").trace
        assert (rows["peak_exact"][0], rows["peak_exact"][-1], rows["peak_bytes"].max()) == (0, 1, 32 * MIB)
        assert trace is None or set(trace.series(points=10**6).allocated_high) <= {30 * MIB, 32 * MIB}
