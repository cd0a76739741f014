"""Each way to run out of memory is known by its source, and no other error is taken for one."""

import json
import textwrap

import pytest

from memviewer.analysis.allocator.error_advice import ADVICE
from memviewer.analysis.allocator.explanation import explain
from memviewer.analysis.allocator.messages import ALLOCATORS
from recorder.format.memory_errors import MEMORIES, classify
from tests.support.cli import ROOT

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MPS = (
    "RuntimeError: MPS backend out of memory (MPS allocated: 6.00 GB, other allocations: 3.00 GiB, max "
    "allowed: 9.25 GB). Tried to allocate 512.00 MB on private pool."
)
XPU = (
    "torch.OutOfMemoryError: XPU out of memory. Tried to allocate 3.00 GiB. GPU 1 has a total capacity of "
    "16.00 GiB. Of the allocated memory 14.00 GiB is allocated by PyTorch, and 0 bytes is reserved by "
    "PyTorch but unallocated."
)
HIP = (
    "HIP out of memory. Tried to allocate 1.00 GiB (GPU 0; 8.00 GiB total capacity; 5.00 GiB already "
    "allocated; 0 bytes free; 7.75 GiB reserved in total by PyTorch)"
)
ALLOCATORS_ASSERTION = 'INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":813'
TRITON = "OutOfResources: out of resource: shared memory, Required: 147456, Hardware limit: 101376. Reducing"
SLURM = "slurmstepd: error: Detected 2 oom_kill events in StepId=77.batch."
WORKER = "RuntimeError: DataLoader worker (pid 4242) is killed by signal: Killed. "

# The source, the message and the bytes requested.
MESSAGES = [
    ("cuda", "torch.OutOfMemoryError: Allocation on device ", None),
    ("cuda", "Tried to allocate 48.00 MiB (GPU 0; 4.00 GiB total capacity", 48 * MIB),
    ("cuda", "CUDA out of memory. Tried to allocate 1,024.00 MiB. GPU", GIB),
    (
        "cuda",
        "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
        "per_process_memory_fraction limit. Requested size: 1.50 GiB",
        3 * GIB // 2,
    ),
    ("hip", HIP, GIB),
    ("xpu", XPU, 3 * GIB),
    ("xpu", "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", None),
    ("mps", MPS, 512 * MIB),
    ("mps", "RuntimeError: Invalid buffer size: 40.00 GB", 40 * GIB),
    ("nvml", f"NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() {ALLOCATORS_ASSERTION}", None),
    (
        "nvml",
        "NVML_SUCCESS == DriverAPI::get()->nvmlDeviceGetHandleByPciBusId_v2_( pci_id, &nvml_device) "
        + ALLOCATORS_ASSERTION,
        None,
    ),
    ("nvml", 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830', None),
    ("driver", "torch.AcceleratorError: CUDA error: out of memory", None),
    ("driver", "RuntimeError: CUDA driver error: out of memory", None),
    ("driver", "RuntimeError: HIP error: out of memory", None),
    ("cublas", "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling hipblasCreate", None),
    ("cublas", "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", None),
    ("cudnn", "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", None),
    ("cudnn", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", None),
    ("cufft", "RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED", None),
    ("nccl", "ncclUnhandledCudaError: Call failed.\nLast error:\nCuda failure 2 'out of memory'", None),
    ("nccl", "Last error:\nFailed to CUDA calloc async 6291456 bytes", 6 * MIB),
    ("triton", "RuntimeError: Triton Error [CUDA]: out of memory", None),
    ("triton-kernel", TRITON, 147456),
    (
        "triton-kernel",
        "No valid triton configs. OutOfMemoryError: out of resource: triton_tem_fused_0 Required: 131072 "
        "Hardware limit:101376",
        131072,
    ),
    (
        "gpu-library",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 4,096 bytes (allocated so far: 0 bytes)",
        4096,
    ),
    ("gpu-library", "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8192 bytes.", 8192),
    (
        "cpu",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes. Error code 12",
        4096,
    ),
    (
        "cpu",
        "data. DefaultCPUAllocator: not enough memory: you tried to allocate 5000 bytes. Buy new RAM!",
        5000,
    ),
    ("cpu", "RuntimeError: $ Torch: not enough memory: you tried to allocate 0GB. Buy new RAM!", None),
    ("numpy", "_ArrayMemoryError: Unable to allocate 298. GiB for an array with shape (200000,)", 298 * GIB),
    ("python", "MemoryError", None),
    ("native", "terminate called after throwing an instance of 'std::bad_alloc'", None),
    ("system", "OSError: [Errno 12] Cannot allocate memory", None),
    ("mapping", "unable to mmap 64 bytes from file </torch_1_2_3>: Cannot allocate memory (12)", 64),
    ("page-file", "OSError: [WinError 1455] The paging file is too small for this operation", None),
    ("page-file", "Couldn't open shared file mapping: <torch_1_2>, error code: <1455>", None),
    ("shared-memory", "unable to write to file </torch_18_22_0>: No space left on device (28)", None),
    ("shared-memory", "unable to allocate shared memory(shm) for file </torch_1_2_0>: Success (0)", None),
    ("shared-memory", "DataLoader worker (pid 7) is killed by signal: Bus error. It is possible", None),
    ("shared-memory", "Error while creating shared memory segment /dev/shm/nccl-aB3 (size 9000)", 9000),
    ("worker", WORKER, None),
    ("sigkill", "Killed", None),
    ("sigkill", "traceback : Signal 9 (SIGKILL) received by PID 31", None),
    ("slurm", SLURM, None),
    ("slurm", "srun: error: gpu-04: tasks 0-3: Out Of Memory", None),
    (
        "oom-killer",
        "Memory cgroup out of memory: Killed process 81 (python) total-vm:9kB, anon-rss:8kB",
        None,
    ),
    ("ray", "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.", None),
    ("other", "RuntimeError: out of memory", None),
]
ORDINARY = [
    "RuntimeError: CUDA error: an illegal memory access was encountered",
    "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED",
    "ncclUnhandledCudaError: Call to CUDA function failed. Cuda failure 1 'invalid argument'",
    "RuntimeError: not enough memory slots in the replay buffer",
    "RuntimeError: the index is out of memory range",
    "ValueError: keep the batch below 64 to avoid CUDA out of memory errors",
    "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
    "AttributeError: module 'torch' has no attribute 'OutOfMemoryError'",
    "ReplayMemoryError: the buffer is empty",
    "AssertionError: MemoryError not raised",
    "OSError: [Errno 28] No space left on device: 'checkpoints/last.pt'",
    "RuntimeError: DataLoader worker (pid 9) is killed by signal: Segmentation fault. ",
    "RuntimeError: DataLoader worker (pid(s) 9) exited unexpectedly",
    "OutOfResources: out of resource: threads, Required: 2048, Hardware limit: 1024.",
    "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***",
    "episode 12: the agent was killed\nmax memory: 1200 MiB",
    '[rank0]:   File "t.py", line 9, in f\n[rank0]:     if "CUDA error: out of memory" in e:\nTypeError: no',
]


def in_a_log(text):
    steps = "".join(f"step {n} loss 0.5 memory 12.00 GiB\n" for n in range(30))
    return f'{steps}Traceback (most recent call last):\n  File "t.py", line 3, in f\n    g()\n{text}\ndone'


@pytest.mark.parametrize(("source", "text", "requested"), MESSAGES)
def test_each_wording_gives_its_source_and_size_alone_and_in_a_log(source, text, requested):
    log = in_a_log(text)
    for pasted in (text, log, textwrap.indent(log, "[rank3]: "), json.dumps({"log": log})):
        told = explain(pasted)
        assert (told.source, told.requested_bytes) == (source, requested), pasted


@pytest.mark.parametrize("text", ORDINARY)
def test_an_error_that_only_mentions_memory_is_none(text):
    assert classify(text) == classify(in_a_log(text)) == []


def test_every_source_is_tested_advised_and_documented():
    page = (ROOT / "docs" / "error-messages.md").read_text(encoding="utf-8")
    assert {source for source, _, _ in MESSAGES} == MEMORIES.keys() == {*ADVICE, *ALLOCATORS}
    assert [source for source in MEMORIES if f"`{source}`" not in page] == []


def test_the_other_sizes_of_a_message_are_read():
    mps, xpu, triton = map(explain, (MPS, XPU, TRITON))
    assert (mps.allocated_bytes, mps.outside_bytes, mps.capacity_bytes) == (6 * GIB, 3 * GIB, 9.25 * GIB)
    assert (xpu.device, xpu.allocated_bytes, xpu.capacity_bytes) == ("xpu:1", 14 * GIB, 16 * GIB)
    assert (xpu.cause, triton.capacity_bytes) == ("tensors", 101376)
    assert explain("Job 5 exceeded memory limit (4100 > 4096), being killed").capacity_bytes == 4096 * KIB


def test_the_advice_suits_the_source():
    assert (
        "PYTORCH_HIP_ALLOC_CONF" in explain(HIP).fix and "before torch 2.12 or ROCm 7.0" in explain(HIP).fix
    )
    assert "num_stages" in explain(TRITON).fix and "batch" not in explain(TRITON).fix
    assert "--mem" in explain(SLURM).fix and not explain(SLURM).probable
    assert explain(WORKER).probable and "Probably" in explain(WORKER).summary
    for _, text, _ in MESSAGES:
        told = explain(text)
        assert told.memory == "device" or "nvidia-smi" not in told.fix, text


def test_the_last_definite_error_of_a_log_decides():
    assert explain(f"{HIP}\n{WORKER}\nKilled").source == "hip"
    assert explain(f"{WORKER}\n{SLURM}").source == "slurm"
    assert explain(f"{HIP}\nCuda failure 2 'out of memory'").requested_bytes == GIB
    survived = explain(f"{HIP}\nretrying with a smaller batch\n{SLURM}")
    assert (survived.source, survived.requested_bytes) == ("slurm", None)
    assert "earlier error in the text is about GPU memory" in survived.summary
