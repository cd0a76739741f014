"""Build zoom levels as rows arrive."""

from __future__ import annotations

import numpy as np

from ..format import TABLES, Table
from ..format.zoom import BLOCK, MERGED, level_name, measures
from .rows import Readable, Rows, dtype, joined, taken


def summarised(tables: Readable, level: str, count: int) -> int:
    """How many rows of the level below are covered by the first `count` of this one."""
    stop = int(tables.read(level, count - 1, count)["stop"][0]) if count else 0
    return max(-(-stop // BLOCK) * BLOCK, 0)


class Zoomer:
    def __init__(self, before: Readable | None = None) -> None:
        self._before = before
        self._waiting: dict[str, tuple[int, Rows]] = {}

    def extended(self, new: dict[str, Rows]) -> dict[str, Rows]:
        """`new`, and the rows that it adds to zoom levels."""
        new = dict(new)
        for table in [TABLES[name] for name in new if name in TABLES and TABLES[name].series_key]:
            for level in range(len(MERGED)):
                name = level_name(table.name, level)
                first, waiting = self._waiting.get(name) or self._resume(table.name, level)
                rows = joined(name, [waiting, new[name]])
                whole = len(rows) // BLOCK * BLOCK
                self._waiting[name] = first + whole, rows[whole:].copy() if whole else rows
                if not whole:
                    break
                new[level_name(table.name, level + 1)] = _summarise(table, level, rows[:whole], first)
        return new

    def _resume(self, table: str, level: int) -> tuple[int, Rows]:
        if self._before is None:
            return 0, np.empty(0, dtype(level_name(table, level)))
        above = level_name(table, level + 1)
        first = summarised(self._before, above, self._before.length(above))
        return first, self._before.read(level_name(table, level), first)


def _summarise(table: Table, level: int, rows: Rows, first: int) -> Rows:
    """Merge neighbours that belong to one series and lie in one block."""
    places = np.arange(len(rows))
    groups = [*(rows[name] for name in table.series_key), places // BLOCK]
    order = np.lexsort(groups)
    rows = taken(rows, order)
    begins = places == 0
    for group in groups:
        begins[1:] |= np.diff(group[order]) != 0
    starts = np.flatnonzero((places - np.maximum.accumulate(places * begins)) % MERGED[level] == 0)

    merged = np.empty(len(starts), dtype(level_name(table.name, level + 1)))
    for name in table.series_key:
        merged[name] = rows[name][starts]
    merged["start"] = first + order[starts]
    merged["stop"] = first + np.maximum.reduceat(order, starts) + 1
    for column in measures(table):
        low, high = (rows[f"{column.name}.{end}" if level else column.name] for end in ("low", "high"))
        merged[f"{column.name}.low"], merged[f"{column.name}.high"] = extremes(low, high, starts)
    return taken(merged, np.argsort(merged["start"]))


def extremes(low: Rows, high: Rows, starts: Rows) -> tuple[Rows, Rows]:
    """The least and the greatest known value of each stretch; unknown where it has none."""
    if low.dtype.kind == "i":  # as unsigned, unknown is the greatest value and never the low one
        low = low.view(f"u{low.itemsize}")
    return np.fmin.reduceat(low, starts).view(high.dtype), np.fmax.reduceat(high, starts)
