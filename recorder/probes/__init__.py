"""One module per source of facts inside the training process. Probes run in the order given here."""

from .allocations import Allocations
from .base import Probe
from .collector import Collections
from .cpu_allocator import CpuAllocator
from .cuda import CUDA_PROBES
from .dispatch import DispatchLines
from .host import HostMemory
from .memray_lines import MemrayLines
from .objects.probe import Objects
from .requests import SampleRequests
from .sharing import Sharing
from .stack_samples import StackSamples

PROBES: tuple[type[Probe], ...] = (HostMemory, SampleRequests, StackSamples, MemrayLines, Objects, Sharing)

TORCH_PROBES: tuple[type[Probe], ...] = (Allocations, Collections, CpuAllocator, DispatchLines, *CUDA_PROBES)
"""Added once the program has imported torch."""
