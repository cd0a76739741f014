"""Bring the holders of an older recording into line with its counters.

Before heaps were dumped whole, a large container was measured from some of its items, and a long graph from
its newest part. Those sizes wander from sample to sample, and may be off by a factor of two.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from memviewer.store.core.tables import Rows
from recorder.format.objects import HEAP, MAPPED

Floats = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]
Pools = dict[tuple[int, int], dict[str, int]]
"""By sample and holder, as in the table `holder_pools`."""

_STORAGES, _GRAPHS = ("tensor_bytes", "saved_bytes"), ("node_bytes",)
_SIZES = (*_STORAGES, *_GRAPHS, "python_bytes")
_SCALED = (*_SIZES, "pinned_bytes", "number_bytes")
_WANDERING = 0.3
"""Items whose estimated size changes by less than this share, from early samples to late, are all alike."""
_ITEMS_READ = 192
"""A longer container was sampled."""
_LARGEST_ERROR = 2.0
_LARGEST_ERROR_OF_A_BUFFER = 1.05
"""What is added to a buffer with a bound is cleared with it, so it must not take in a leak beside it."""


class Counters(NamedTuple):
    """At each sample of a process. NaN where unknown."""

    tensors: dict[int, Floats]
    """By the number of the device's name."""
    heap: Floats
    shared: Floats
    cpu: int | None
    """The number of the name `cpu`."""


def fitted(holders: Rows, samples: Rows, counters: Counters) -> tuple[Rows, Pools]:
    """Return the holders of one process with their estimates fitted, and where their tensors lie."""
    holders = holders[np.isin(holders["sample"], samples["sample"])]
    if not len(holders):
        return holders, {}
    forest = _Forest(holders, np.searchsorted(samples["sample"], holders["sample"]), len(samples))
    was_cut_short = samples["complete"][forest.place] == 0
    is_sound = np.ones(len(holders), bool)
    for own in _by_path(holders):
        is_sound[own] = _not_cut_short(holders[own], was_cut_short[own])
    _steady_items(forest, is_sound)
    for device, counter in counters.tensors.items():
        _fit(forest, _STORAGES, holders["device"] == device, counter)
    is_graph = holders["nodes"] > 0
    if np.ptp(forest.total(_GRAPHS, is_graph)) > np.ptp(forest.total(("python_bytes",))):
        _fit(forest, _GRAPHS, is_graph, counters.heap - forest.total(("python_bytes",)))
    rows = forest.summed_up()
    return rows[is_sound], _borrowed(forest, rows, counters)


class _Forest:
    """The trees of all samples, with each row's own sizes apart from those below it."""

    def __init__(self, rows: Rows, place: npt.NDArray[np.intp], samples: int) -> None:
        self.rows, self.place, self._samples = rows, place, samples
        numbers = {key: index for index, key in enumerate(rows[["sample", "holder"]].tolist())}
        parents = np.array([numbers.get(key, -1) for key in rows[["sample", "parent"]].tolist()])
        self.parent = np.where(parents < np.arange(len(rows)), parents, -1)
        depth = np.zeros(len(rows), int)
        for index in np.flatnonzero(self.parent >= 0).tolist():
            depth[index] = depth[self.parent[index]] + 1
        self.levels = [np.flatnonzero(depth == level) for level in range(1, depth.max() + 1)]
        self.own = {name: self._own(np.maximum(rows[name], 0).astype(float)) for name in _SCALED}

    def _own(self, totals: Floats) -> Floats:
        below = self.parent >= 0
        return totals - np.bincount(self.parent[below], totals[below], len(totals))

    def with_those_below(self, own: Floats) -> Floats:
        totals = own.copy()
        for level in reversed(self.levels):
            np.add.at(totals, self.parent[level], totals[level])
        return totals

    def handed_down(self, values: Floats, unset: float) -> Floats:
        """Give each row the value of the outermost row above it that has one."""
        values = values.copy()
        for level in self.levels:
            above = values[self.parent[level]]
            values[level] = np.where(above != unset, above, values[level])
        return values

    def total(self, columns: tuple[str, ...], chosen: Mask | bool = True) -> Floats:
        """Return a sum for each sample."""
        sizes = sum((self.own[name] for name in columns), np.zeros(len(self.rows)))
        return np.bincount(self.place, sizes * chosen, self._samples).astype(np.float64)

    def summed_up(self) -> Rows:
        rows = self.rows.copy()
        for name in _SCALED:
            rows[name] = self.with_those_below(self.own[name]).round()
        rows["retained_bytes"] = sum(rows[name] for name in _SIZES)
        return rows


def _by_path(rows: Rows) -> Iterator[npt.NDArray[np.intp]]:
    order = np.argsort(rows["path"], kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(rows["path"][order])) + 1)


def _not_cut_short(rows: Rows, met_deadline: Mask) -> Mask:
    """A search that met its deadline makes a container look emptier, or its many new items tiny."""
    sizes = np.append(0, np.maximum.accumulate(rows["retained_bytes"])[:-1])
    items = np.append(0, np.maximum.accumulate(rows["items"])[:-1])
    least = sizes * np.maximum(_WANDERING * rows["items"] / np.maximum(items, 1), 1)
    is_cut: Mask = met_deadline & (rows["items"] > items) & (rows["retained_bytes"] < least)
    return ~is_cut


def _steady_items(forest: _Forest, is_sound: Mask) -> None:
    """Where a container's items are all alike, its exact length gives its size."""
    rows, factors = forest.rows, np.ones(len(forest.rows))
    is_sampled = (
        is_sound & (rows["estimated"] == 1) & (rows["items"] > _ITEMS_READ) & (rows["retained_bytes"] > 0)
    )
    for own in _by_path(rows):
        own = own[is_sampled[own]]
        if len(own) < 2 or rows["chained"][own].max() == 1:
            continue
        each = rows["retained_bytes"][own] / rows["items"][own]
        early, late = (half.mean() for half in np.array_split(each, 2))
        if abs(late - early) <= _WANDERING * early:
            factors[own] = each.mean() / each
    factors = forest.handed_down(factors, unset=1.0)
    for sizes in forest.own.values():
        sizes *= factors


def _fit(forest: _Forest, columns: tuple[str, ...], in_pool: Mask, counter: Floats) -> None:
    """Scale the estimates in a pool so that the holders grow as its counter does."""
    rows = forest.rows
    # A row is marked as estimated if any below it is. Nodes were always counted at one typical size.
    is_estimated = in_pool & ((rows["estimated"] == 1) | (columns == _GRAPHS))
    estimates, exact = forest.total(columns, is_estimated), forest.total(columns, in_pool & ~is_estimated)
    usable = np.flatnonzero(np.isfinite(counter) & (estimates > 0))
    usable = usable[len(usable) // 3 :]
    if len(usable) < 3 or np.ptp(estimates[usable]) < _WANDERING * estimates[usable].max():
        return
    # By the median, since the first and the last sample may have more or less than a step leaves.
    rises = np.diff(estimates[usable])
    factor = (
        np.median(np.diff((counter - exact)[usable])[rises > 0] / rises[rises > 0])
        if (rises > 0).any()
        else 1
    )
    has_bound = (is_estimated & (rows["bound"] >= 0)).any()
    if factor < 1 / _LARGEST_ERROR or factor > (_LARGEST_ERROR_OF_A_BUFFER if has_bound else _LARGEST_ERROR):
        return  # That is no error of an estimate: the pool has other growth, or they lie in another pool.
    for name in columns:
        forest.own[name][is_estimated] *= factor


def _borrowed(forest: _Forest, rows: Rows, counters: Counters) -> Pools:
    """What CPU tensors gained beyond the allocator's count lies in numpy's memory, or in shared memory."""
    if counters.cpu not in counters.tensors:
        return {}
    own = sum((forest.own[name] for name in _STORAGES), np.zeros(len(rows))) * (
        rows["device"] == counters.cpu
    )
    gains = own.copy()
    for indexes in _by_path(rows):
        gains[indexes] -= own[indexes[0]] if forest.place[indexes[0]] == 0 else 0
    gains = np.maximum(gains, 0)
    count = len(counters.heap)
    excess = np.nan_to_num(np.bincount(forest.place, own, count) - counters.tensors[counters.cpu]).clip(0)
    shares = np.minimum(excess / np.maximum(np.bincount(forest.place, gains, count), 1), 1)
    borrowed = forest.with_those_below(gains * shares[forest.place]).round()
    pools: Pools = {}
    for index in np.flatnonzero(borrowed > 0).tolist():
        row, size, place = rows[index], int(borrowed[index]), forest.place[index]
        sizes = {"cpu": int(row["tensor_bytes"] + row["saved_bytes"]) - size, MAPPED: 0}
        sizes[HEAP] = int(row["node_bytes"] + row["python_bytes"])
        sizes[MAPPED if counters.shared[place] >= excess[place] else HEAP] += size
        pools[int(row["sample"]), int(row["holder"])] = sizes
    return pools
