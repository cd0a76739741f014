"""The state at a failed allocation, also when the program goes on to catch the error."""

from __future__ import annotations

from types import FrameType
from typing import Any

from ...runtime.frames import stack_of
from ...runtime.isolation import callers, other_stacks, undisturbed
from ...runtime.unpatched import get_ident, interpreter, time
from ..base import Host, Probe, Sample
from .blocks import CudaBlocks
from .counters import CudaCounters
from .devices import CudaDevices, backend, device_name, shielded, torch, torch_version, when_started
from .history import CudaHistory
from .optimizers import missing_state, stepping_optimizer

_SECONDS, _SHARE = 2.0, 0.02
"""What samples at failures may cost in all. A search for the largest batch fails many times."""
_MOST_ROWS = 10_000


class CudaFailures(Probe):
    name = "cuda oom"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._open, self._count = True, 0
        self._began, self._spent = time.monotonic(), 0.0
        self._pending: dict[int, tuple[int, dict[str, Any]]] = {}
        """By thread: the device and the row that wait for their sample."""
        if hasattr(torch()._C, "_cuda_attach_out_of_memory_observer"):
            when_started(shielded(host, self.name, self._attach))

    def _attach(self) -> None:
        if not self._open or backend() != "native":
            return
        if torch_version() < (2, 5) and torch()._C._cuda_getDeviceCount() > 1:
            # There the observer reaches only the first device, and breaks the others' errors.
            self.host.gap(self.name, "before torch 2.5, failures are seen only with one visible GPU")
        else:
            # An observer cannot be detached, so after `close` it only returns.
            torch()._C._cuda_attach_out_of_memory_observer(shielded(self.host, self.name, self._observe))

    def _observe(self, index: int, wanted: int, limit: int, free: int) -> None:
        self._count += 1
        if not self._open or self._count > _MOST_ROWS:
            return
        row = {
            "device": device_name(index),
            "segment_bytes": wanted,
            "limit_bytes": limit,
            "free_bytes": free,
        }
        row["stream"] = torch()._C._cuda_getCurrentRawStream(index)
        undisturbed(lambda: row.update(_place(self._frames(), index)))
        if devices := self.host.find(CudaDevices):
            devices.add(index)
            counters = devices.counters(index)
            row |= {name: counters[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes")}
        if timeline := self.host.find(CudaCounters):
            row["time"] = now = time.time()
            timeline.on_step(now)
        self._pending[get_ident()] = index, row
        began = time.monotonic()
        if self._spent < _SECONDS + _SHARE * (began - self._began):
            self.host.sample("oom")
            self._spent += time.monotonic() - began
        if self._pending.pop(get_ident(), None):
            self.host.write("ooms", row)

    def _frames(self) -> list[FrameType]:
        """The failing stack. Backward runs on a thread with none, so there take the one that waits for it."""
        own = callers(interpreter._getframe(2))
        if stack_of(own):
            return own
        stacks = other_stacks()
        return next((stacks[thread] for thread in list(self.host.loop.in_backward) if thread in stacks), own)

    def on_sample(self, sample: Sample) -> None:
        if sample.trigger != "oom" or get_ident() not in self._pending:
            return
        index, row = self._pending.pop(get_ident())
        blocks, history = self.host.find(CudaBlocks), self.host.find(CudaHistory)
        # The observer is told only the size of the segment. A trace has the request.
        row["requested_bytes"] = blocks.failed_requests.get(index) if blocks else None
        if history and history.tracing and (trace := history.traces.get(index)):
            row["event"], trace.last_failure = trace.last_failure, None
        sample.add("ooms", **row)

    def forget(self) -> None:
        self._open = False

    close = forget


def _place(frames: list[FrameType], index: int) -> dict[str, Any]:
    columns: dict[str, Any] = {"stack": stack_of(frames)}
    if (node := torch()._C._current_autograd_node()) is not None:
        columns["node"] = node.name()
    if (optimizer := stepping_optimizer(frames[0] if frames else None)) is not None:
        columns["optimizer"] = type(optimizer).__name__
        columns["missing_state_bytes"] = missing_state(optimizer, device_name(index))
    return columns
