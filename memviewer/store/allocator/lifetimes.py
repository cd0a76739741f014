"""Pair allocations with their frees, a part of a trace at a time."""

from __future__ import annotations

import numpy as np

from memviewer.store.allocator.fold import ALLOCATED_SIGN, successors
from memviewer.store.core.tables import Rows
from recorder.format.allocator import Action
from recorder.storage.rows import copied

LIFETIME = np.dtype(
    [
        ("address", "i8"),
        ("size", "i8"),
        ("stack", "u4"),
        ("order", "i8"),  # its rank by age
        ("born", "i8"),  # it is allocated after the events from `born` up to, not including, `died`
        ("died", "i8"),
        ("older", "?"),  # it was there before: `born` is only where the range or window begins
        ("freed", "?"),  # otherwise `died` is only where the range or window ends
    ]
)


class Lifetimes:
    """Takes what `Trace.chunks` gives."""

    def __init__(self) -> None:
        self.open = np.zeros(0, LIFETIME)
        """Those that were not freed so far."""
        self._count = 0

    def feed(self, first: int, state: Rows | None, events: Rows) -> Rows:
        """The lifetimes that reach into these events, oldest first."""
        if state is not None:
            self.open = self._born(state.compress(state["action"] == Action.BLOCK))
            self.open["born"], self.open["older"] = first, True
        sign = ALLOCATED_SIGN[events["action"]]
        concerned = np.flatnonzero(sign)
        allocates = sign[concerned] > 0
        new = self._born(events.take(concerned[allocates]))
        new["born"] = first + concerned[allocates]

        carried = len(self.open)
        following = successors(np.concatenate([self.open["address"], events["address"][concerned]]))
        following = np.concatenate([following[:carried], following[carried:][allocates]])
        spans = copied(self.open, new)
        spans["freed"] = following >= carried
        ends = np.append(concerned, len(events))
        spans["died"] = first + ends[np.where(following >= carried, following - carried, -1)]
        self.open = spans.compress(~spans["freed"])
        return spans

    def _born(self, rows: Rows) -> Rows:
        spans = np.zeros(len(rows), LIFETIME)
        for name in ("address", "size", "stack"):
            spans[name] = rows[name]
        spans["order"] = self._count + np.arange(len(rows))
        self._count += len(rows)
        return spans
