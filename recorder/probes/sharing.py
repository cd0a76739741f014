"""Shared memory and, in a forked process, how much of what it inherited has been copied since."""

from __future__ import annotations

from ..system.memory import shared_bytes, shared_memory_bytes
from .base import Host, Probe, Sample


class Sharing(Probe):
    """Comes after the dump of the heap, so as to leave out the pages that the dump itself un-shares."""

    name = "sharing"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._shared: int | None = None
        self._copied = 0

    def before_sample(self, sample: Sample) -> None:
        sample.summary["shared_bytes"] = shared_memory_bytes()
        shared = shared_bytes() if self.host.forked else None
        if shared is not None:
            self._copied += 0 if self._shared is None else self._shared - shared
            sample.summary["copied_bytes"] = max(self._copied, 0)

    def on_sample(self, sample: Sample) -> None:
        self._shared = shared_bytes() if self.host.forked else None
