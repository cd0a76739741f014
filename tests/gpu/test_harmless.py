"""Ways in which reading the CUDA allocator could disturb the program."""

import json

import pytest

from memviewer.store import open_run
from tests.support.gpu import MIB, record_on_gpu, run_on_gpu, torch_is_at_least

INFERENCE = """
    import json, sys, torch
    model = torch.nn.Linear(256, 256).cuda()
    seen = []
    with torch.no_grad():
        for _ in range(12):
            output = model(torch.ones(8, 256, device="cuda"))
            snapshot = torch.cuda.memory._snapshot()
            stacks = [block["frames"] for segment in snapshot["segments"] for block in segment["blocks"]]
            seen.append([torch._C._cuda_isHistoryEnabled(), any(snapshot["device_traces"]), any(stacks)])
    print(json.dumps([seen, "torch._dynamo" in sys.modules, "torch._inductor" in sys.modules]))
"""


def test_a_program_sees_nothing_of_our_history_and_gets_no_imports_from_it(tmp_path):
    recording = record_on_gpu(tmp_path, INFERENCE)
    assert recording.done.stdout == run_on_gpu(tmp_path, INFERENCE).stdout
    with open_run(str(recording.path)) as run:
        events = run.table("allocator_events")
    assert events["stack"][events["action"] == 1].all()
    assert not events["stack"][events["action"] == 2].any()


def test_a_history_that_was_started_behind_our_wrappers_is_left_on(tmp_path):
    text = """
        import gc, torch
        torch.ones(1, device="cuda")
        wrapper = torch._C._cuda_record_memory_history
        native = next(c.cell_contents for c in wrapper.__closure__ if type(c.cell_contents) is type(len))
        torch._C._cuda_record_memory_history = native
        torch.cuda.memory._record_memory_history(stacks="python")
        torch._C._cuda_record_memory_history = wrapper
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(8):
            torch.empty(1000 + step, dtype=torch.uint8, device="cuda")
            optimizer.step()
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
        print([event["size"] for event in trace if event["action"] == "alloc" and event["size"] >= 1000])
    """
    recording = record_on_gpu(tmp_path, text, options=["--trace-steps", "3:5"])
    assert json.loads(recording.done.stdout) == list(range(1000, 1008))


def test_a_worker_that_is_forked_in_a_traced_step_logs_nothing(tmp_path):
    text = """
        import os, torch
        first = torch.empty(1000, dtype=torch.uint8, device="cuda")
        if os.fork() == 0:
            with torch.profiler.record_function("load"):
                os._exit(0)
        os.wait()
        second = torch.empty(2000, dtype=torch.uint8, device="cuda")
    """
    recording = record_on_gpu(tmp_path, text)
    assert "RecordFunction" not in recording.done.stderr
    with open_run(str(recording.path)) as run:
        events = run.table("allocator_events")
    assert events["requested"][events["action"] == 1].tolist() == [1000, 2000]
    assert [gap for gap in recording.report["gaps"] if gap["probe"].startswith("cuda")] == []


@pytest.mark.emulated
def test_a_pool_whose_allocator_needs_the_gil_does_not_deadlock(tmp_path):
    text = """
        import ctypes, faulthandler, time, torch
        faulthandler.dump_traceback_later(120, exit=True)
        runtime, size, pointer = ctypes.CDLL(None), ctypes.c_size_t, ctypes.c_void_p

        @ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
        def allocate(count, device, stream):
            time.sleep(1.5)  # Long enough for the timer to read the counters, and to take a deep sample.
            runtime.cudaMalloc(ctypes.byref(address := pointer()), size(count))
            return address.value

        @ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)
        def free(address, count, device, stream):
            runtime.cudaFree(pointer(address))

        torch.ones(1, device="cuda")
        time.sleep(0.6)
        addresses = (ctypes.cast(function, pointer).value for function in (allocate, free))
        allocator = torch._C._cuda_customAllocator(*addresses)
        pool = torch.cuda.MemPool(allocator)
        with torch.cuda.use_mem_pool(pool):
            weights = [torch.empty(64 << 20, dtype=torch.uint8, device="cuda") for _ in range(2)]
        print(torch.cuda.memory_allocated())
    """
    recording = record_on_gpu(tmp_path, text)
    assert recording.report["devices"][0]["allocated_bytes"] == int(recording.done.stdout) == 128 * MIB


def test_the_async_backend_is_not_read_during_a_capture(tmp_path):
    text = """
        import json, time, torch
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        def step():
            optimizer.zero_grad()
            model(torch.ones(4, 64, device="cuda")).sum().backward()
            optimizer.step()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            began = time.time()
            step()
            time.sleep(1.5)
            ended = time.time()
        print(json.dumps([began, ended]))
    """
    recording = record_on_gpu(tmp_path, text, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    began, ended = json.loads(recording.done.stdout)
    with open_run(str(recording.path)) as run:
        times = run.table("device_steps")["time"]
    assert (times < began).any() and not ((began < times) & (times < ended)).any()


# These check what is decided by the version, for bugs of torch that no test at start-up can show.
AS_VERSION = """
    import os, torch
    torch.__version__ = type(torch.__version__)("{version}")
    os.environ["{variable}"] = "max_split_size_mb:64"
    torch._C._cuda_memorySnapshot = lambda *args: {{"segments": [], "device_traces": []}}
    pinned = torch.ones(1000).pin_memory()
    try:
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda:1")
    except torch.OutOfMemoryError:
        kept = torch.ones(1, device="cuda:1")
"""


@pytest.mark.emulated
@pytest.mark.skipif(not torch_is_at_least("2.13"), reason="it needs torch's counters of pinned memory")
@pytest.mark.parametrize(
    ("version", "variable", "new"),
    [("2.3.0", "PYTORCH_ALLOC_CONF", False), ("2.13.0", "PYTORCH_HIP_ALLOC_CONF", True)],
)
def test_what_an_older_torch_gets_wrong_is_left_out(tmp_path, version, variable, new):
    recording = record_on_gpu(tmp_path, AS_VERSION.format(version=version, variable=variable), devices=2)
    with open_run(str(recording.path)) as run:
        assert len(run.table("ooms")) == new
        assert run.table("devices")["max_split_bytes"][0] == 64 * MIB * new
        pinned = run.table("pinned_steps")[-1]
    assert pinned[["allocated_bytes", "reserved_bytes"]].tolist() == (4096 if new else -1, 4096)
