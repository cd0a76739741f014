"""The tensor memory that Python's cyclic collector frees when the program's own allocations start it."""

from __future__ import annotations

from typing import Any

from ..runtime.unpatched import gc
from .allocations import Allocations
from .base import Host, Probe


class Collections(Probe):
    """The callback is in C. In Python code there, an exception from a signal handler would be dropped."""

    name = "collections"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._allocations: Any = host.find(Allocations)
        self._hook: Any = self._allocations and self._allocations.hook
        if self._hook:
            self._hook.collections()  # A forked child inherits its parent's.
            gc.callbacks.append(self._hook.on_collection)

    def on_tick(self, now: float) -> None:
        if freed := self._hook and self._hook.collections():
            step_at = self._allocations.step_at
            rows = (
                {"step": step_at(clock), "freed_bytes": size, "device": "cpu" if gpu < 0 else f"cuda:{gpu}"}
                for clock, gpu, size in freed
            )
            self.host.write("collections", *rows)

    def close(self) -> None:
        self.forget()
        self.on_tick(0.0)

    def forget(self) -> None:
        if self._hook and self._hook.on_collection in gc.callbacks:
            gc.callbacks.remove(self._hook.on_collection)
