"""The allocator's counters at each step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...format import TABLES, UNKNOWN
from ...steps.fast_path import Plan
from ..allocations import Allocations
from ..base import Host, Probe, Sample
from .blocks import CudaBlocks
from .devices import CudaDevices, backend, device_name, goes_without_cuda, torch, torch_version
from .history import CudaHistory
from .levels import Levels
from .peaks import Peaks

_COLUMNS = TABLES["device_steps"].names[2:]
_PINNED_INTERVAL = 1.0
_NOTABLE_GROWTH = 1 << 20
_NOTABLE_FACTOR = 1.25
_WARM_UP_STEPS = 5


class CudaCounters(Probe):
    name = "cuda counters"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._devices = host.find(CudaDevices)
        self._writers: dict[int, Callable[..., None]] = {}
        self._peaks: Peaks | None = None
        self._levels: Levels | None = None
        self._fast_rows: dict[int, tuple[int, ...] | None] = {}
        """By device: what the next rows have in common, if the hook can supply the rest."""
        self._skipped = False
        """Whether torch's peaks include steps that the fast path has recorded."""
        self._blocks = host.find(CudaBlocks)
        self._late = bool(torch().cuda.is_initialized())
        """The first peaks then include the time before the recording."""
        self._native = True
        self._pinned_due = 0.0
        self._pinned = (0, 0)
        self._step = host.step
        self._allocated = self._sampled_high = 0
        self._highest: dict[int, list[int]] = {}
        """By device: the peaks of allocated and reserved bytes in all rows so far."""
        self._abandoned: dict[int, list[int]] = {}
        """Those of the steps before the count restarted, which are all part of the new first step."""
        self._reserved_marks: dict[int, float] = {}

    def is_idle(self) -> bool:
        return goes_without_cuda(self.host)

    def on_step(self, now: float) -> None:
        stepped, self._step = self.host.step != self._step, self.host.step
        if self._devices is None or not self._devices.used or not self._devices.readable():
            return
        self._allocated = 0
        if self._peaks is None:
            self._peaks, self._native = Peaks(torch()._C), backend() == "native"
            if self._native and (allocations := self.host.find(Allocations)) and allocations.hook:
                self._levels = Levels(allocations.hook, torch()._C)
        for index in self._devices.used:
            first = index not in self._writers
            if first:
                self._writers[index] = self.host.packer("device_steps", _COLUMNS, device=device_name(index))
            # The timer must not reset: the program may be allocating between our reading and the reset.
            counters, *peaks = self._peaks.take(index, restart=stepped)
            sizes = self._sizes(index, counters, self._devices.settings.expandable)
            if self._late:
                peaks = [sizes[1], sizes[3]]
            if index in self._abandoned:
                peaks = list(map(max, peaks, self._abandoned[index]))
            self._highest[index] = list(map(max, peaks, self._highest.get(index, peaks)))
            seen = self._levels.take(index, restart=stepped) if self._levels else None
            if seen and self._skipped:
                peaks = [max(seen[2], sizes[1]), max(seen[3], sizes[3])]
            retries = counters.get("num_alloc_retries", UNKNOWN) if self._native else UNKNOWN
            self._writers[index](self._step, now, *sizes, *peaks, not self._late, retries)
            # The hook is trusted only while it agrees with torch.
            agrees = seen == (sizes[1], sizes[3], *peaks)
            shared = (UNKNOWN, 0, UNKNOWN, sizes[3], UNKNOWN, sizes[5], 0, sizes[3], True, retries)
            self._fast_rows[index] = shared if agrees else None
            self._allocated += sizes[1]
            self._watch_reserved(index, sizes[3])
        if stepped:
            self._late, self._skipped, self._abandoned = False, False, {}
        if now >= self._pinned_due:
            self._pinned_due = now + _PINNED_INTERVAL
            self._read_pinned()

    def plan(self, plan: Plan) -> None:
        for index in self._devices.used if self._devices else ():
            # The destructor of a pool releases its segments, and the hook hears nothing of that.
            if (shared := self._fast_rows.pop(index, None)) and self._devices and not self._devices.has_pools:
                plan.gpu_rows[index] = self.host.template(self._writers[index], 0, 0, *shared)
            else:
                plan.end_before(0)

    def after_fast_path(self) -> None:
        self._step, self._skipped = self.host.step, True

    def _watch_reserved(self, index: int, reserved: int) -> None:
        """Fragmentation grows the cache and no tensor, so the deep samples do not see it."""
        if self._step >= _WARM_UP_STEPS and reserved > self._reserved_marks.get(index, 0):
            if index in self._reserved_marks and (history := self.host.find(CudaHistory)):
                history.trace_soon()
            self._reserved_marks[index] = _NOTABLE_FACTOR * reserved

    def on_restart(self) -> None:
        self._step, self._abandoned = 0, dict(self._highest)

    def _sizes(self, index: int, counters: Any, expandable: bool) -> tuple[int, ...]:
        """Requested, allocated, active, reserved, stranded and private bytes."""
        allocated, active, reserved = (
            counters[name]["all"]["current"] for name in ("allocated_bytes", "active_bytes", "reserved_bytes")
        )
        if not self._native:  # cudaMallocAsync leaves the others at zero
            return UNKNOWN, allocated, active, reserved, UNKNOWN, UNKNOWN
        private, private_split = (self._blocks and self._blocks.private.get(index)) or (UNKNOWN, 0)
        # The counter leaves out expandable segments.
        split = counters["inactive_split_bytes"]["all"]["current"]
        stranded = UNKNOWN if expandable else max(split - private_split, 0)
        return counters["requested_bytes"]["all"]["current"], allocated, active, reserved, stranded, private

    def _read_pinned(self) -> None:
        read = getattr(torch().cuda.memory, "host_memory_stats_as_nested_dict", None)
        counters = read() if read else {}
        # At first the two were named as on the device. Later `allocated` came to include the cache.
        names = (
            ("allocated_bytes", "reserved_bytes")
            if "reserved_bytes" in counters
            else ("active_bytes", "allocated_bytes")
        )
        in_use, held = (counters.get(name, {}).get("current", UNKNOWN) for name in names)
        if torch_version() < (2, 13):
            in_use = UNKNOWN  # These versions miss frees, so the counter rises as if it leaked.
        if held != UNKNOWN and (in_use, held) != self._pinned:
            self._pinned = (in_use, held)
            self.host.write("pinned_steps", {"allocated_bytes": in_use, "reserved_bytes": held})

    def wants_sample(self) -> bool:
        return self._allocated > self._sampled_high + _NOTABLE_GROWTH

    def on_sample(self, sample: Sample) -> None:
        self._sampled_high = max(self._sampled_high, self._allocated)

    def forget(self) -> None:
        if self._peaks is not None:
            self._peaks.forget()
        if self._levels is not None:
            self._levels.close()

    def close(self) -> None:
        if self._peaks is not None:
            self._peaks.close()
        if self._levels is not None:
            self._levels.close()
