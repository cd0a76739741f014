"""Deep samples that a viewer asks for."""

from __future__ import annotations

from ..launch.control import Requests
from .base import Host, Probe

_PATIENCE = 1.0
"""Seconds to wait for the end of a step, where samples compare best."""


class SampleRequests(Probe):
    name = "requests"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._requests = Requests(host.options.spool)
        self._label: str | None = None
        self._asked = 0.0

    def on_tick(self, now: float) -> None:
        if self._label is None:
            self._label, self._asked = self._requests.take(), now
        elif abs(now - self._asked) >= _PATIENCE:
            self.on_step(now)

    def is_idle(self) -> bool:
        return self._label is None

    def on_step(self, now: float) -> None:
        if self._label is not None:
            label, self._label = self._label, None
            self.host.sample("manual", label)
