"""What the window's terms mean, for tooltips."""

from __future__ import annotations

_TERMS = {
    "parameters": "The model's weights.",
    "gradients": "The .grad of the parameters.",
    "optimizer": "Optimizer state, such as Adam's two moments for each parameter.",
    "activations": "Tensors with a grad_fn, and tensors that autograd saved for backward.",
    "other": "Tensors of no other category: inputs, buffers and detached results.",
    "unclassified": "In use, but of no known category. Categories are known at deep samples alone.",
    "allocated": "Bytes in blocks that are in use: torch.cuda.memory_allocated().",
    "requested": "The bytes that were asked for, before the allocator rounded them up.",
    "reserved": "Bytes that PyTorch took from the driver, in use or cached: torch.cuda.memory_reserved().",
    "rounding": "Lost because the allocator rounds each request up.",
    "cached": "Reserved but not in use. PyTorch keeps it for later tensors; nvidia-smi counts it as used.",
    "reusable": "Cached in wholly free segments or pages. empty_cache() would return it to the driver.",
    "stranded": "Cached between live blocks. It serves only requests that fit, and empty_cache() leaves it.",
    "private pools": "Cached in pools of CUDA graphs or a MemPool, which ordinary tensors cannot use.",
    "outside": "This process's device memory outside PyTorch's allocator: the CUDA context and libraries.",
    "others and driver": "Device memory that other processes use, or that the driver keeps for itself.",
    "not pytorch's": "Outside PyTorch's allocator, in this process or in others: NVML could not tell which.",
    "free or not a tensor": "Only tensors are recorded. Between them, malloc may hold anything, or nothing.",
    "pinned by": "Lines whose small blocks keep a mostly free segment from going back to the driver.",
    "strands": "The free bytes that those blocks keep reserved.",
    "what if": "A value for PYTORCH_CUDA_ALLOC_CONF, tried by replaying the trace through a model.",
    "host": "Resident memory at the end. A forked worker shares most of it with its parent.",
    "trend": "Host and GPU memory together, after the warm-up. For a forked worker, its private memory.",
    "capacity": "The size of the device.",
    "peak": "The most that was in use at once within each step.",
    "rss": "Resident memory: the RAM that the process touches, shared pages included.",
    "private": "Resident memory shared with no other process. It grows as a forked worker copies pages.",
    "malloc": "Bytes in use from malloc: CPU tensors, large Python objects and native libraries.",
    "tensors": "Live bytes from torch's CPU allocator.",
    "python": "Python objects and numpy arrays that names in the program reach, at deep samples.",
    "native": "Bytes in use from malloc that are not torch's CPU tensors.",
    "pinned": "Page-locked host memory in PyTorch's cache, as from pin_memory().",
    "limit": "The size of the machine or the limit of its cgroup, whichever is less.",
    "saved": "Bytes that only autograd graphs hold, saved for a backward pass.",
    "nodes": "Live autograd nodes. They should not grow from one step or episode to the next.",
    "duration": "The time that each step took, deep samples aside.",
    "holder": "The shortest path from a name in the program to the memory. [*] stands for every item.",
    "retained": "The bytes that this holder keeps alive. Each object counts under one path alone.",
    "growth": "The change since the earlier sample, or over the run or the dragged range.",
    "age": "For how many steps its oldest content has existed.",
    "items": "The length of the container.",
    "largest free block": "The largest request that the cache could serve without asking the driver.",
    "deep sample": "A look at every live tensor, graph and holder, taken at widening intervals.",
}


def explain(term: str) -> str:
    """Empty for a term that needs no explaining."""
    return _TERMS.get(term.lower(), "")
