"""DataLoader workers: their batches, and the wait before a short-lived one is recorded."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ..runtime.interruptions import ignoring
from ..runtime.isolation import callers, unnoticed
from ..runtime.patches import Announced, Patch, remove_all
from ..runtime.unpatched import interpreter, time
from ..system.memory import Footprint

YOUTH = 1.0
"""Seconds. A worker that ends sooner, and has not grown, is not worth a dump."""
_WATCHED_BATCHES = 5
"""Later, growth is looked for when the count of batches has doubled. Each look reads /proc."""


def hook_batches(fetching: Callable[[], None]) -> list[Patch]:
    """Have it called whenever a worker begins a batch."""
    utils = sys.modules["torch.utils.data._utils"]

    def announce(fetcher: object) -> None:
        if utils.worker._worker_info is not None:
            fetching()

    kinds = (utils.fetch._MapDatasetFetcher, utils.fetch._IterableDatasetFetcher)
    return [Patch(kind, "fetch", Announced(kind.fetch, announce)) for kind in kinds]


def forked_by_loader() -> bool:
    """To be asked just after a fork, while the frames are still the parent's."""
    loader = getattr(sys.modules.get("torch.utils.data.dataloader"), "__dict__", None)
    return any(
        frame.f_globals is loader and frame.f_code.co_name == "__init__"
        for frame in callers(interpreter._getframe(1))
    )


class WaitingWorker:
    """Only counts batches, until the worker has lived a while or grown.

    A recording touches hundreds of pages, and each is copied. That adds a third to a small worker.
    """

    def __init__(self, record: Callable[[int], None]) -> None:
        """`record` gets the number of batches so far."""
        self._record, self._batches = record, 0
        self._began, self._footprint = time.monotonic(), Footprint()
        self._patches = hook_batches(self._on_batch)

    def _on_batch(self) -> None:
        self._batches += 1
        looks = self._batches <= _WATCHED_BATCHES or self._batches.bit_count() == 1
        with ignoring(Exception):
            old = time.monotonic() - self._began > YOUTH
            if self._patches and (old or (looks and self._footprint.has_grown())):
                remove_all(self._patches)
                unnoticed(self._record, self._batches)
