"""The blocks in use after any of a run of rows, without folding or sorting the rows again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from memviewer.store.allocator.fold import ACTIVE_SIGN, RESERVED_SIGN, Ints, fold
from memviewer.store.core.tables import Rows
from recorder.format.allocator import Action

Column = npt.NDArray[Any]
_MOST_COUNTED = 1 << 20


class LiveBlocks:
    """The blocks that are not free, by address. A column is gathered when it is first asked for."""

    def __init__(self, source: Mapping[str, Column], chosen: Ints, stop: int) -> None:
        self._source, self._chosen, self._stop = source, chosen, stop
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = self._gather(name)
        return self._columns[name]

    def __setitem__(self, name: str, column: Column) -> None:
        self._columns[name] = column

    def at(self, name: str, rows: Ints) -> Column:
        """As `self[name][rows]` for a recorded column, without gathering all of it."""
        return self._source[name].take(self._chosen[rows])

    def _gather(self, name: str) -> Column:
        if name == "pending":
            return self["released"] < self._stop
        if name == "order":
            return distinct(self["born"])[1]
        if name == "bytes_before":
            return np.append(0, np.cumsum(self["size"]))
        if name == "reach":  # its end, or that of an earlier block around it whose free was missed
            return np.maximum.accumulate(self["address"] + self["size"])
        if name in ("category", "storage"):
            return np.full(len(self), -1, np.int32)
        return self._source[name].take(self._chosen)


class BlockIndex:
    """Every block that some rows add, by address, with the rows between which it lives."""

    def __init__(self, rows: Rows) -> None:
        self.length = len(rows)
        action = np.ascontiguousarray(rows["action"])
        self._segment_places = np.flatnonzero(RESERVED_SIGN.take(action))
        self._segment_rows = rows.take(self._segment_places)

        places = np.flatnonzero((ACTIVE_SIGN.take(action) != 0) | (action == Action.FREE_REQUESTED))
        address = rows["address"][places]
        order = np.argsort(address, kind="stable")
        places, address = places[order], address[order]
        sign = ACTIVE_SIGN.take(action[places])
        adds, active = sign > 0, sign != 0
        born = places[adds]
        self._died = self._following(places[active], address[active])[adds[active]]
        # A row that follows a living block at its address can only be a request to free it.
        released = np.where(action[born] == Action.PENDING_BLOCK, 0, self._following(places, address)[adds])
        self._columns = {name: rows[name][born] for name in ("size", "requested", "stack", "step", "time")}
        self._columns |= {"address": address[adds], "born": born.astype(np.int32), "released": released}
        np.copyto(self._columns["requested"], self._columns["size"], where=self._columns["requested"] < 0)

    def _following(self, places: Ints, address: Ints) -> npt.NDArray[np.int32]:
        following = np.full(len(places), self.length, np.int32)
        np.copyto(following[:-1], places[1:], casting="same_kind", where=address[1:] == address[:-1])
        return following

    def after(self, stop: int) -> tuple[Rows, LiveBlocks]:
        """The rows of the segments, and the blocks, that the first `stop` rows leave."""
        segments = fold(self._segment_rows[: np.searchsorted(self._segment_places, stop)])
        alive = np.flatnonzero((self._columns["born"] < stop) & (self._died >= stop))
        return segments, LiveBlocks(self._columns, alive, stop)


def distinct(numbers: Column) -> tuple[Ints, Ints]:
    """As `np.unique` with the inverse, for numbers from 0. Small ones are counted, which beats sorting."""
    if (highest := int(numbers.max(initial=0))) > _MOST_COUNTED:
        return np.unique(numbers, return_inverse=True)
    numbers = numbers.astype(np.intp, copy=False)
    seen = np.zeros(highest + 1, bool)
    seen[numbers] = True
    found, ranks = np.flatnonzero(seen), np.empty(highest + 1, np.intp)
    ranks[found] = np.arange(len(found))
    return found, ranks.take(numbers)
