"""Programs that allocate blocks of known sizes, and count their own steps."""

import json

import numpy as np
import pytest

from memviewer.analysis.allocator.ledger import ledger_series
from memviewer.store import open_run
from memviewer.store.allocator import PENDING, allocator_of
from tests.support.cli import report
from tests.support.gpu import MIB, gpu_environment, programs, record_on_gpu, run_on_gpu
from tests.support.gpu.emulator import CONTEXT
from tests.support.gpu.neighbours import neighbour

pytestmark = pytest.mark.emulated

PRELUDE = (
    programs.PRELUDE
    + """
    import threading
    from recorder import Recorder, export_snapshot
"""
)

STEPS = """
    peaks = []
    with Recorder() as recorder:
        for step, size in enumerate([50, 90, 20, 30, 70, 10, 40, 12, 14, 16]):
            torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
            if step == 4:
                torch.cuda.reset_peak_memory_stats(0)
            if step == 5:
                block(4).record_stream(torch.cuda.Stream())  # its free is noticed at the next allocation
            if step == 6:
                try:
                    torch.empty(3000 * MIB + 1, dtype=torch.uint8, device="cuda")
                except torch.cuda.OutOfMemoryError:
                    pass
            time.sleep(0.011)
            recorder.step()
            peaks.append(torch.cuda.max_memory_allocated(0) // MIB)
    print(json.dumps([peaks, torch.cuda.max_memory_allocated(0) // MIB, torch._C._cuda_isHistoryEnabled()]))
"""


@pytest.fixture(scope="module", params=["", "expandable_segments:True"], ids=["default", "expandable"])
def steps(request, tmp_path_factory):
    how = {"options": ["--trace-steps", "5:8"], "env": {"PYTORCH_CUDA_ALLOC_CONF": request.param}}
    recording = record_on_gpu(tmp_path_factory.mktemp("steps"), PRELUDE + STEPS, **how)
    with open_run(str(recording.path)) as run:
        yield recording, run


def test_peaks_are_true_per_step_and_the_programs_own_are_unchanged(steps):
    recording, run = steps
    assert json.loads(recording.done.stdout) == [[50, 90, 90, 90, 0, 10, 40, 40, 40, 40], 40, False]
    rows = run.table("device_steps")
    rows = rows[np.unique(rows["step"], return_index=True)[1]][-10:]
    assert (rows["peak_bytes"] // MIB).tolist() == [50, 90, 20, 30, 70, 10, 40, 12, 14, 16]
    assert rows["peak_exact"].all()


def test_only_the_steps_that_were_asked_for_are_traced(steps):
    recording, run = steps
    allocator = allocator_of(run, 0, "cuda:0")
    events = allocator.trace.events(0, allocator.trace.length)
    allocations = events[events["action"] == 1]
    assert allocations[["step", "size"]].tolist() == [
        (5, 10 * MIB),
        (5, 4 * MIB),
        (6, 40 * MIB),
        (7, 12 * MIB),
    ]
    assert run.stack(allocations["stack"][0])[0].line == recording.line("torch.empty(size * MIB")
    assert len(allocator.trace.windows) == 1
    assert PENDING in allocator.at_event(allocator.trace.event_at("step", 5)).blocks["state"]


def test_a_caught_oom_is_captured_with_its_request_and_event(steps):
    recording, run = steps
    (oom,), (row,) = recording.report["ooms"], run.table("ooms")
    assert (oom["requested_bytes"], oom["cause"]) == (3000 * MIB + 512, "request")
    assert allocator_of(run, 0, "cuda:0").trace.events(row["event"], row["event"] + 1)["action"] == [9]
    assert recording.report["ended"] == "exit"
    assert any("caught the error" in finding["summary"] for finding in recording.findings)


OWN_HISTORY = """
    with Recorder() as recorder:
        kept = [block(1)]
        recorder.step()
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=60)
        for step in range(70):
            kept.append(torch.empty(512 * (step + 1), dtype=torch.uint8, device="cuda"))
            recorder.step()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    sizes = [event["size"] for event in trace if event["action"] == "alloc"]  # our dumps leave markers
    print(json.dumps([sizes, len(trace), torch._C._cuda_isHistoryEnabled()]))
"""


def test_a_history_that_the_program_starts_during_ours_keeps_its_events_and_its_limit(tmp_path):
    recording = record_on_gpu(tmp_path, PRELUDE + OWN_HISTORY)
    sizes, entries, enabled = json.loads(recording.done.stdout)
    assert (entries, enabled) == (60, True) and len(sizes) >= 30
    assert sizes == [512 * (step + 1) for step in range(70)][-len(sizes) :]
    assert any("records CUDA memory history" in gap["reason"] for gap in recording.report["gaps"])
    assert recording.report["devices"][0]["allocated_bytes"] == MIB + 512 * sum(range(71))


def test_cuda_is_not_started_for_a_program_that_does_not_start_it(tmp_path):
    script = """
    with Recorder() as recorder:
        for step in range(5):
            recorder.step()
            time.sleep(0.1)
        recorder.snapshot()
    print(torch.cuda.is_initialized(), flush=True)
    if os.fork() == 0:
        os._exit(block(1).numel() != MIB)  # fails if the parent has as much as started the driver
    print(os.wait()[1])
    """
    recording = record_on_gpu(tmp_path, PRELUDE + script)
    assert recording.done.stdout == "False\n0\n"
    with open_run(str(recording.path)) as run:
        assert not len(run.table("devices", 0))


OUTSIDE = """
    kept = block(1)
    with Recorder() as recorder:
        for step in range(12):
            recorder.step()
            take_outside(16)
            wait_for_nvml()
    block(100)
"""


def test_growth_outside_the_allocator_is_a_leak_and_a_larger_desktop_takes_the_blame_for_the_oom(tmp_path):
    env = gpu_environment()
    with neighbour(env, 1500 * MIB, lists="graphics"):
        recording = record_on_gpu(tmp_path, PRELUDE + OUTSIDE, env=env, code=1)
    (leak,) = recording.leaks
    assert (leak["kind"], leak["device"]) == ("native", "cuda:0")
    assert leak["bytes_per_step"] == pytest.approx(16 * MIB, rel=0.25)
    assert recording.report["ooms"][0]["cause"] == "other-process"


def test_memory_of_a_process_that_nvml_does_not_list_is_not_charged_to_this_one(tmp_path):
    script = """
    kept = block(1)
    with Recorder() as recorder:
        for step in range(2):
            recorder.step()
            wait_for_nvml()
    block(300)
    """
    env = gpu_environment()
    with neighbour(env, 1500 * MIB, lists="none"):  # as in another container
        recording = record_on_gpu(tmp_path, PRELUDE + script, env=env, code=1)
    (oom,) = (finding for finding in recording.findings if finding["kind"] == "oom")
    assert {figure["label"]: figure["bytes"] for figure in oom["figures"]}["outside the allocator"] == CONTEXT
    assert recording.report["ooms"][0]["cause"] == "other-process"


def test_the_async_backend_without_nvml_gives_unknowns_and_an_oom_from_its_message(tmp_path):
    script = """
    kept = block(1600)
    with Recorder() as recorder:
        recorder.step()
    time.sleep(2)  # The writer tries NVML only once it has seen a device in use.
    block(200)
    """
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "EMULATED_GPU_NVML": "missing"}
    recording = record_on_gpu(tmp_path, PRELUDE + script, env=env, code=1)
    (device,) = recording.report["devices"]
    assert device["allocated_bytes"] == 1600 * MIB
    assert (device["segments"], device["largest_free_block_bytes"]) == (None, None)
    assert {gap["probe"] for gap in recording.report["gaps"]} >= {"cuda blocks", "nvml"}
    with open_run(str(recording.path)) as run:
        parts = ledger_series(run, 0, "cuda:0").parts
    assert all(np.isnan(parts[key][-1]) for key in ("rounding", "stranded", "outside", "others", "free"))
    (oom,) = (finding for finding in recording.findings if finding["kind"] == "oom")
    # Some versions end this message before its figures.
    request = 200 * MIB if "Requested" in recording.done.stderr else None
    assert {figure["label"]: figure["bytes"] for figure in oom["figures"]}.get("request") == request


LATE = """
    def bindings():
        return [torch._C._cuda_memoryStats, torch._C._cuda_record_memory_history]

    block(90)
    kept = block(30)
    export_snapshot("now.h5")
    before, busy = bindings(), True

    def allocate_all_the_time():
        while busy:
            block(2)
            time.sleep(0.0001)

    with Recorder("run.h5") as recorder:
        (thread := threading.Thread(target=allocate_all_the_time)).start()
        for step in range(5):
            time.sleep(0.05)
            recorder.step()
        busy = False
        thread.join()
    assert torch.cuda.max_memory_allocated(0) == 90 * MIB and not torch._C._cuda_isHistoryEnabled()
    torch.cuda.reset_peak_memory_stats(0)
    assert before == bindings()
"""


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    run_on_gpu(folder := tmp_path_factory.mktemp("late"), PRELUDE + LATE)
    return folder


def test_export_snapshot_holds_the_blocks_with_no_recorder_running(late):
    (device,) = report(late / "now.h5")["devices"]
    sizes = [device[f"{name}_bytes"] // MIB for name in ("allocated", "reserved", "largest_free_block")]
    assert (sizes, device["segments"]) == ([30, 90, 60], 1)


def test_a_late_recorder_marks_its_first_peak_keeps_up_with_threads_and_leaves_nothing_behind(late):
    with open_run(str(late / "run.h5")) as run:
        rows, trace = run.table("device_steps"), allocator_of(run, 0, "cuda:0").trace
        assert (rows["peak_exact"][0], rows["peak_exact"][-1], rows["peak_bytes"].max()) == (0, 1, 32 * MIB)
        assert trace is None or set(trace.series(points=10**6).allocated_high) <= {30 * MIB, 32 * MIB}
