"""Attribute: share each pool's growth out among holders. What none of them claims is the remainder."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from memviewer.analysis.growth import thresholds as least
from memviewer.analysis.growth.detect import Floats, Shape, Trend, detect
from memviewer.analysis.growth.history import History, Track
from memviewer.analysis.growth.holders import Growth, Outcome, growths, is_recent, outermost
from memviewer.analysis.growth.pools import HELD, MemoryPool, PoolKind, pools
from memviewer.store.core.holder_paths import PathLink, shortened

_ON_DEVICE, _ON_HEAP = ("tensor_bytes", "saved_bytes"), ("node_bytes", "python_bytes")
_GRAPHS = ("saved_bytes", "node_bytes")
_RELEASED = "what is released again, has stopped growing, or counts in another pool"


class Account(NamedTuple):
    """Rates on the history's axis. The shares and the remainder sum to the pool's."""

    pool: MemoryPool
    shares: dict[str, float]
    """By holder."""
    remainder: float
    unexplained: bool
    """Whether the remainder is too large to be an error of measurement."""

    @property
    def unexplained_rate(self) -> float:
        """The most by which it can have grown with no known cause."""
        return self.remainder if self.pool.trend.grows else self.pool.trend.resolution


class Attribution:
    def __init__(self, history: History, cycles: dict[Track, float]) -> None:
        """`cycles` are piles of garbage, with the rates at which it is made."""
        self.history, self.pools, self._cycles = history, pools(history), cycles
        self._held = [pool for pool in self.pools if pool.kind in HELD]
        found = growths(history)
        self.unnamed = [growth for growth in found if growth.track.origin == "unknown"]
        """Tensors that the census found, and that no name reaches."""
        aliased = [growth for growth in found if self._is_aliased(growth)]
        self.growths = [g for g in found if g.track.origin != "unknown" and g not in aliased]
        named = [track for track in history.tracks if not track.multiplies and track.origin != "unknown"]
        self._made_once = [track for track in named if _is_made_once(track)]
        results = [track for track in history.tracks if track.part.link is PathLink.CELL_RESULT]
        emptied = [g.track for g in found if g.outcome is Outcome.RELEASED or g in aliased]
        emptied = [track for track in emptied if track.origin != "unknown"]
        self._released = [*self._made_once, *filter(_is_released, named), *emptied, *results]
        """These are shown to be no cause of lasting growth."""
        for pool in self._held:
            pool.trend = self._trend_under_released(pool)
        self.accounts = [self._account(pool) for pool in self.pools]

    def _columns(self, pool: MemoryPool, track: Track) -> tuple[str, ...]:
        """The sizes of a holder that are in a pool. With no counter of tensors, they are in the heap."""
        if pool.kind is PoolKind.HEAP:
            counted = any(one.kind is PoolKind.TENSORS and one.device == "cpu" for one in self.pools)
            return _ON_HEAP if counted or track.device != "cpu" else (*_ON_HEAP, *_ON_DEVICE)
        return _ON_DEVICE if pool.kind is PoolKind.TENSORS and pool.device == track.device else ()

    def _is_aliased(self, growth: Growth) -> bool:
        """Samples that miss a sawtooth's releases show growth that its pool does not."""
        track, (steps, ages) = growth.track, growth.track.ages
        if not growth.trend.grows or not growth.gains_items:
            return False
        young, last = len(steps) and ages[-1] <= steps[-1] / 2, self.history.x[self.history.running][-1:]
        for pool in (pool for pool in self._held if self._columns(pool, track) == _ON_DEVICE):
            if young and pool.trend.shape is Shape.PERIODIC and np.ptp(pool.y) >= growth.size / 2:
                return True
            # It was in the pool at the last sample, and later the whole pool was much smaller than it.
            size = self._sizes(pool, [track], last)
            counted = np.interp(last, pool.x, pool.y) >= (1 - least.COUNTING_ERROR) * size
            if (counted & (pool.y[pool.x > last] < size / 2)).any():
                return True
        return False

    def _trend_under_released(self, pool: MemoryPool) -> Trend:
        """What comes and goes, as a rollout does, hides slower growth until it is taken out of the pool."""
        x = self.history.x[self.history.running]
        # Between two readings with a release, the counter's value at a sample is unknown.
        after = np.searchsorted(pool.x, x).clip(1, len(pool.x) - 1)
        x = x[np.isin(x, pool.x) | ((pool.y[after] >= pool.y[after - 1]) & (x < pool.x[-1]))]
        sizes = self._sizes(pool, outermost(self._released), x)
        hides = len(x) and np.ptp(sizes) >= least.MAIN_SHARE * np.ptp(pool.y) > 0
        if not hides or pool.is_notable(pool.trend.rate):
            return pool.trend
        rest = np.interp(x, pool.x, pool.y) - sizes
        trend, later = detect(x, rest), pool.x > x[-1]
        # If it went on after the last sample, the pool never fell far below its line.
        line = rest[-1] + trend.rate * (pool.x[later] - x[-1] - least.MAIN_SHARE * (pool.x[later] - x[0]))
        return trend if trend.rate > pool.trend.rate and (pool.y[later] >= line).all() else pool.trend

    def _explained(self) -> list[Track]:
        """Holders whose whole series is accounted for. One that has only slowed may go on growing."""
        told = (g.track for g in self.growths if g.trend.grows or _has_stopped(g))
        return outermost([*told, *self._released, *self._cycles])

    def _sizes(self, pool: MemoryPool, tracks: Iterable[Track], x: Floats) -> Floats:
        return sum((track.at(x, *self._columns(pool, track)) for track in tracks), np.zeros(len(x)))

    def _window(self, pool: MemoryPool) -> Floats:
        """The samples in which a pool grew, with the one before."""
        x = self.history.x[self.history.running]
        first = max(int(np.searchsorted(x, pool.trend.start, "right")) - 1, 0)
        return np.array(x[min(first, max(len(x) - least.FEWEST_SAMPLES, 0)) :])

    def _is_sampled(self, pool: MemoryPool) -> bool:
        """Whether there are samples from the stretch over which it was measured."""
        x = self._window(pool)
        return bool(len(x) >= least.FEWEST_SAMPLES and x[-1] > pool.trend.start)

    def _unclaimed(self, pool: MemoryPool) -> float:
        """Holders are taken from the pool sample by sample, which also takes their noise out of it."""
        if not self._is_sampled(pool):
            return self._unclaimed_by_rates(pool)
        x, explained = self._window(pool), self._explained()
        whole = _slope(x, np.interp(x, pool.x, pool.y))
        claimed = _slope(x, self._sizes(pool, explained, x))
        # A tensor made from an array is in the heap, and a holder's tensors may be on several devices.
        # What is released again has a slope only by chance, which must not clear another pool's growth.
        lasting = [track for track in explained if track not in self._released]
        made_once = [track for track in explained if track in self._made_once]
        for other in (other for other in self._held if other is not pool):
            counted = np.interp(x, other.x, other.y) - self._sizes(other, made_once, x)
            surplus = _slope(x, self._sizes(other, lasting, x)) - max(_slope(x, counted), 0)
            claimed += min(max(surplus, 0), max(whole - claimed, 0))
        return min(whole - claimed, pool.trend.rate) if claimed else pool.trend.rate

    def _unclaimed_by_rates(self, pool: MemoryPool) -> float:
        """Where the samples ended before the pool was measured. What other pools lack may be in this one."""
        growing = {g: g.part_until_full(pool.trend) for g in self.growths if g.trend.grows}

        def rest(of: MemoryPool) -> float:
            return of.trend.rate - sum(g.rate_of(*self._columns(of, g.track)) * growing[g] for g in growing)

        surplus = sum(max(-rest(other), 0) for other in self._held if other is not pool)
        return rest(pool) - min(surplus, max(rest(pool), 0))

    def _account(self, pool: MemoryPool) -> Account:
        rate = pool.trend.rate
        if not pool.trend.grows or pool.kind not in HELD:
            return Account(pool, {}, rate, pool.is_notable(rate))
        rest = self._unclaimed(pool)
        parts = {growth: growth.part_until_full(pool.trend) for growth in self.growths if growth.trend.grows}
        shares = {g: max(g.rate_of(*self._columns(pool, g.track)), 0) * parts[g] for g in parts}
        errors = {growth: self._error(pool, growth) * parts[growth] for growth in parts}
        cycles = least.ESTIMATE_ERROR * sum(self._cycles.values())
        counting = least.ROUNDING_ERROR if pool.is_exact and self._is_sampled(pool) else least.COUNTING_ERROR
        unexplained = rest > sum(errors.values()) + cycles + counting * rate
        if abs(rate - sum(shares.values()) - rest) <= least.COUNTING_ERROR * rate and not unexplained:
            rest = rate - sum(shares.values())
        unexplained &= pool.is_notable(rest)
        if unexplained and (growth := self._holder_of(pool, rest)):
            self.growths.append(growth)
            growth.correction = rest - growth.rate_of(*self._columns(pool, growth.track))
            shares[growth], rest, unexplained = rest, 0.0, False
        elif not cycles and pool.gain(rate) >= pool.least_gain:
            excess = 0.0 if unexplained else rest
            if pool.exact_part:
                excess = self._excess(pool.exact_part, sum(shares.values()), sum(errors.values()))
            for growth, change in self._corrections(pool, errors, excess).items():
                growth.correction += change
                shares[growth] += change
                rest -= min(change, max(rest, 0))
        named = {shortened(growth.trail[-1].path): share for growth, share in shares.items() if share}
        if abs(cleared := rate - rest - sum(named.values())) >= 1:
            named[_RELEASED] = cleared
        return Account(pool, named, rest, unexplained)

    def _excess(self, part: MemoryPool, measured: float, error: float) -> float:
        """By how much a part of a pool outgrows the holders, if that is within their error."""
        excess = min(self._unclaimed(part), part.trend.rate - measured) if part.trend.grows else 0.0
        return excess if 0 < excess <= error else 0.0

    def _corrections(self, pool: MemoryPool, errors: dict[Growth, float], rest: float) -> dict[Growth, float]:
        """The counter is exact, so estimates are fitted to it. Only those of graphs can be too high."""
        if rest < 0:
            columns = {g: [name for name in self._columns(pool, g.track) if name in _GRAPHS] for g in errors}
            errors = {g: -least.CLEARING_ERROR * max(g.rate_of(*columns[g]), 0) for g in errors}
        total = sum(errors.values())
        return {g: errors[g] * min(rest / total, 1) for g in errors if total and g.outcome is Outcome.LEAK}

    def _error(self, pool: MemoryPool, growth: Growth) -> float:
        """How much faster than measured a holder may grow in a pool."""
        columns = self._columns(pool, growth.track)
        # Nodes and the headers of objects are counted at typical sizes. The data of arrays is exact.
        headers = least.SMALL_TENSOR_BYTES * growth.rate_of("tensors")
        rough = growth.rate_of("node_bytes", "number_bytes") + headers
        error = least.ESTIMATE_ERROR
        if growth.outcome is not Outcome.LEAK:
            error = min(least.CLEARING_ERROR, growth.scatter)
        return max(rough * ("node_bytes" in columns), error * growth.rate_of(*columns) * growth.estimated, 0)

    def _holder_of(self, pool: MemoryPool, rest: float) -> Growth | None:
        """The innermost holder that gained much of the remainder, though too unevenly to show a trend."""
        x, explained = self._window(pool), self._explained()
        for track in reversed(self.history.tracks) if len(x) > 1 else ():
            if track.multiplies or track.origin == "unknown" or not set(track.chain).isdisjoint(explained):
                continue
            inner = [one for one in explained if track in one.chain]
            sizes = self._sizes(pool, [track], x) - self._sizes(pool, inner, x)
            if min(_slope(x, sizes), (sizes[-1] - sizes[0]) / np.ptp(x)) >= least.MAIN_SHARE * rest:
                self.growths = [growth for growth in self.growths if growth.track is not track]
                return Growth(track, pool.trend._replace(start=x[0], end=x[-1]), inner)
        return None


def _slope(x: Floats, y: Floats) -> float:
    centred = x - x.mean()
    return float(centred @ (y - y[0]) / (centred @ centred))


def _has_stopped(growth: Growth) -> bool:
    sizes = growth.track.sizes
    return growth.trend.shape is not Shape.PERIODIC and bool(sizes[-1] - sizes[-2] <= np.ptp(sizes) / 1000)


def _is_made_once(track: Track) -> bool:
    sizes = track.at(track.history.x[track.history.running], "retained_bytes")
    once = np.count_nonzero(np.diff(sizes)) == 1
    return bool(once and track.last["estimated"] != 1 and len(sizes) > least.FEWEST_SAMPLES)


def _is_released(track: Track) -> bool:
    """All that it held earlier is gone. Arrays have no known age, but one that shrinks was replaced."""
    if len(track.ages[0]):
        # The age of its tensors says nothing of the Python objects beside them.
        return is_recent(track) and 2 * track.fullest["python_bytes"] < track.peak
    shrunk = track.sizes < (1 - least.MAIN_SHARE) * np.maximum.accumulate(track.sizes)
    return bool(track.last["estimated"] != 1 and shrunk[len(shrunk) // 2 :].sum() > 1)
