"""The `steps` table: time and host memory at the end of each step."""

from __future__ import annotations

import sys

from ..format import TABLES, UNKNOWN
from ..runtime.unpatched import time
from ..steps.fast_path import Plan
from ..system import memory
from .allocations import Allocations
from .base import Host, Probe, Sample

_NOTHING = (UNKNOWN, UNKNOWN)
_EARLY_ROWS = 256
"""These have every counter, so that a short run can be judged."""
_FEWEST_EARLY_ROWS, _EARLY_SECONDS = 60, 10.0
"""Slow steps need fewer, since the readings by the clock are soon as many."""
_INTERVAL = 0.25
"""Seconds between readings after that."""
_HEAP_ALLOWANCE = 0.1
"""Seconds that malloc's statistics may take in the early rows."""
_HEAP_SHARE = 0.001
"""The part of the run's time that they may take otherwise."""
_HEAP_WIDENING, _AFFORDABLE = 0.04, 0.005
"""They are also read whenever the step count has grown by this part; less often if they take longer."""
_MODES_WIDENING = 1.3


class HostMemory(Probe):
    name = "host"
    passive = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._write = host.packer("steps", TABLES["steps"].names[1:])
        self._allocations: Allocations | None = None
        self._early = _EARLY_ROWS
        self._early_until = time.time() + _EARLY_SECONDS
        self._allowance = _HEAP_ALLOWANCE
        self._last_reading = self._last_heap = self._heap_pause = self._heap_step = 0.0
        self._modes_step = 0.0
        if memory.resident_and_data() is None:
            host.gap("host", "memory at each step is read from /proc, which this system lacks")
        elif memory.heap() is None:
            host.gap("heap", "this process's malloc gives no statistics")

    def on_restart(self) -> None:
        self._early, self._allowance = _EARLY_ROWS, _HEAP_ALLOWANCE
        self._early_until = time.time() + _EARLY_SECONDS
        self._heap_step = self._modes_step = 0.0

    def on_step(self, now: float) -> None:
        host = self.host
        step, duration = host.step, host.last_duration
        kernel = heap = _NOTHING
        # NaN marks a timer's row and the last one. A clock that is set back must not stop the readings.
        due = self._early or step >= self._heap_step
        if due or duration != duration or not 0 <= now - self._last_reading < _INTERVAL:
            self._last_reading, self._early = now, max(self._early - 1, 0)
            if step >= _FEWEST_EARLY_ROWS and now > self._early_until:
                self._early = 0
            self._allocations = self._allocations or host.find(Allocations)
            kernel = self._read_kernel()
            if step >= self._modes_step and duration == duration:
                self._write_modes(step)
            if step >= self._heap_step or not 0 <= now - self._last_heap < self._heap_pause:
                heap = self._read_heap(step, now)
        tensors = self._allocations.end_step() if self._allocations else _NOTHING
        self._write(step, now, duration, *kernel, *heap, *tensors, host.own_bytes)

    def plan(self, plan: Plan) -> None:
        plan.end_before(0 if self._early else self._heap_step)
        if self._allocations:
            plan.clock = self._allocations.clock()
            plan.host_row = self.host.template(self._write, 0, 0, 0, *_NOTHING * 3, self.host.own_bytes)

    def before_sample(self, sample: Sample) -> None:
        sample.summary["data_bytes"] = self._read_kernel()[1]

    def _read_kernel(self) -> tuple[int, int]:
        """Without the logs of traces, which would look like memory that the program takes and releases."""
        hook = self._allocations.hook if self._allocations else None
        # Read first: a trace that begins in between then makes a spike, which lowers no floor.
        logs, sizes = hook.log_bytes() if hook else 0, memory.resident_and_data()
        return (sizes[0], sizes[1] - logs) if sizes else _NOTHING

    def _write_modes(self, step: int) -> None:
        """Autocast is on for one thread only, so the timer cannot read it."""
        self._modes_step = step * _MODES_WIDENING
        core = getattr(sys.modules.get("torch"), "_C", None)
        if hasattr(core, "_is_any_autocast_enabled") and core is not None:
            autocast = core._is_any_autocast_enabled() and core.is_autocast_cache_enabled()
            profiler = getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)
            self.host.write("modes", {"autocast": int(autocast), "profiler": int(profiler)})

    def _read_heap(self, step: int, now: float) -> tuple[int, int]:
        """Its cost grows with malloc's free chunks, from microseconds to a tenth of a second."""
        began = time.thread_time()
        heap = memory.heap()
        cost = time.thread_time() - began
        self._allowance -= cost
        self._last_heap = now
        self._heap_pause = 0.0 if self._early and self._allowance > 0 else cost / _HEAP_SHARE
        self._heap_step = step * (1 + _HEAP_WIDENING * max(cost / _AFFORDABLE, 1)) + 1
        return heap or _NOTHING
