"""Count: the totals of a process that need no dump of the heap. No byte is in two of them."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from functools import cached_property

import numpy as np

from memviewer.analysis.allocator.ledger import readings
from memviewer.analysis.growth import thresholds as least
from memviewer.analysis.growth.detect import Floats, Trend, detect
from memviewer.analysis.growth.history import History
from recorder.format.timeline import TENSORS_OUTSIDE_MALLOC

Counter = tuple[Floats, Floats]
"""Places on a history's axis, and bytes."""


class PoolKind(Enum):
    TENSORS = "tensors"
    HEAP = "Python objects, autograd nodes and native memory"
    SHARED = "shared memory"
    OUTSIDE = "memory outside PyTorch's allocator"
    DEVICE = "memory outside PyTorch's allocator, of any process"
    COPIED = "pages copied from the parent"
    TOUCHED = "memory that was set aside earlier"
    FREE = "memory that malloc holds free"


_GAINS = {
    PoolKind.TENSORS: least.TENSOR_GAIN,
    PoolKind.HEAP: least.HEAP_GAIN,
    PoolKind.SHARED: least.HEAP_GAIN,
    PoolKind.TOUCHED: least.HEAP_GAIN,
    PoolKind.OUTSIDE: least.DRIVER_GAIN,
    PoolKind.DEVICE: least.DRIVER_GAIN,
}
HELD = (PoolKind.TENSORS, PoolKind.HEAP, PoolKind.SHARED)
"""The pools that Python names can hold."""


class MemoryPool:
    def __init__(self, history: History, kind: PoolKind, counter: Counter, device: str = "cpu") -> None:
        self.history, self.kind, self.device = history, kind, device
        self.x, self.y = counter
        self.least_gain = _GAINS.get(kind, least.PAGE_GAIN)
        self.is_coarse = False
        """Whether it counts address space, which comes in arenas."""

    @cached_property
    def trend(self) -> Trend:
        return detect(self.x, self.y)

    @property
    def is_exact(self) -> bool:
        """Whether it counts bytes, and was read at the very moments of the deep samples."""
        read = self.history.has_own_steps and len(self.history.sampled("heap_bytes")[0])
        return bool(read and self.device == "cpu" and self.kind is not PoolKind.SHARED and not self.is_coarse)

    def gain(self, rate: float) -> float:
        """A worker's samples begin only once it has grown, so what grows from the first grew before it."""
        earlier = self.history.has_own_steps and self.trend.since <= self.x[0]
        return rate * float(self.x[-1] - (1 if earlier else self.trend.since))

    def is_notable(self, rate: float) -> bool:
        """Whether this much of its growth is reported when no holder has it."""
        gain, pace = self.gain(rate), rate / self.history.scale
        slow = pace >= least.SLOW_POOL_RATE and gain >= least.SLOW_POOL_GAIN
        return self.trend.grows and gain >= self.least_gain and (pace >= least.POOL_RATE or slow)


def pools(history: History) -> list[MemoryPool]:
    shortest = least.FEWEST_STEPS - 1 if history.by_step else least.FEWEST_SECONDS
    every = (*_device_pools(history), *_host_pools(history))
    return [pool for pool in every if len(pool.x) >= least.FEWEST_SAMPLES and np.ptp(pool.x) >= shortest]


def _device_pools(history: History) -> Iterator[MemoryPool]:
    run, process = history.run, history.process
    for device in run.keys("device_steps", process.index):
        x, allocated = history.counter("device_steps", "allocated_bytes", device)
        # Holders are measured without the allocator's rounding, which fast steps have only now and then.
        read, requested = history.counter("device_steps", "requested_bytes", device)
        rounding = np.interp(x, read, np.interp(read, x, allocated) - requested) if len(read) else 0
        yield MemoryPool(history, PoolKind.TENSORS, (x, allocated - rounding), device)
        seen = readings(run, process.index, device)
        own = ~np.isnan(seen.outside)
        certain = own.sum() >= 2 * least.FEWEST_SAMPLES
        rows = own if certain else np.ones(len(own), bool)
        x, firsts = history.places(seen.step[rows], seen.time[rows])
        if len(x) and (history.by_step or np.ptp(x) >= least.DRIVER_SECONDS):
            values = (seen.outside if certain else seen.beyond)[rows][firsts]
            yield MemoryPool(history, PoolKind.OUTSIDE if certain else PoolKind.DEVICE, (x, values), device)


def _host_pools(history: History) -> Iterator[MemoryPool]:
    tensors, heap, free, data, resident, own = (
        history.host_counter(column)
        for column in ("tensor_bytes", "heap_bytes", "heap_free_bytes", "data_bytes", "rss", "own_bytes")
    )
    shared = history.sampled("shared_bytes")
    yield MemoryPool(history, PoolKind.TENSORS, tensors)
    # An allocator of torch's own is outside malloc's count, and takes its address space long before its use.
    nothing = np.zeros(0), np.zeros(0)
    is_apart = TENSORS_OUTSIDE_MALLOC in history.run.info(history.process.index)
    in_malloc, apart = (nothing, tensors) if is_apart else (tensors, nothing)
    malloc = MemoryPool(history, PoolKind.HEAP, _minus(heap, in_malloc, own))
    # Python's small objects, and what else is mapped beside malloc, show only in a coarser counter.
    mapped = MemoryPool(history, PoolKind.HEAP, _minus(data, free, in_malloc, own))
    mapped.least_gain, mapped.is_coarse = least.MAPPED_GAIN, True
    # That allocator keeps the pages of freed tensors for a while.
    touched_by_tensors = apart[0], np.maximum.accumulate(apart[1])
    touched = MemoryPool(history, PoolKind.TOUCHED, _minus(resident, data, shared, touched_by_tensors))
    extra = mapped.trend.rate - malloc.trend.rate
    # Address space that is never touched, as a thread's stack or a device's memory, takes no RAM.
    in_use = _minus(resident, free, touched_by_tensors)
    in_ram = mapped.trend.grows and mapped.trend.rate_of(*in_use) > mapped.trend.rate / 2
    beside = in_ram and extra > least.COUNTING_ERROR * malloc.trend.rate and mapped.is_notable(extra)
    if beside or (not len(malloc.x) and (in_ram or not mapped.trend.grows)):
        yield mapped
    else:
        yield malloc
    yield MemoryPool(history, PoolKind.SHARED, shared)
    yield MemoryPool(history, PoolKind.COPIED, history.sampled("copied_bytes"))
    yield MemoryPool(history, PoolKind.FREE, free)
    yield touched


def _minus(whole: Counter, *parts: Counter) -> Counter:
    """At the places where all are known, if they share enough. A part that is never known is left in."""
    x, y = whole
    for places, values in (part for part in parts if len(part[0])):
        both = np.isin(x, places)
        if both.sum() >= len(places) / 2 and both.sum() > len(x) / 8 and both[len(x) * 3 // 4 :].any():
            x, y = x[both], y[both]
        y = y - np.interp(x, places, values)
    return x, y
