"""The one detector of growth: from a series of sizes to its shape, rate and start.

It judges the floor of the series, which is the level that it never again falls below.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
Indexes = npt.NDArray[np.intp]

_WINDOWS = (0.9, 0.5, 0.25, 0.1)
"""The last parts of a series that are tried. The start is warm-up, and one growth may hide a later one."""
_LEVELS = 48
"""A rise is at least one part in this many of the whole gain, so that a trickle makes none."""
_FEWEST_RISES, _MANY_RISES = 3, 8
"""Fewer than the first are things made once. The second are too many to be chance."""
_JUMP = 5
"""A rise this many times the third largest was made once. The last of a doubling series is 4 times."""
_TOOTH = 1 / 8
"""A fall by this part of the series' height is a release."""
_OVERDUE = 1.5
"""A rise or a release that is this many times later than any before is not coming."""
_PAUSE = 2.5
"""Nor is a rise after a standstill this many times longer than any before."""
_SLOWED, _SLOWED_STAIRS = 0.55, 0.25
"""Growth is levelling off when its second half is this much slower. Few rises give a rougher pace."""
_EVEN = 0.88
"""What goes on after that must keep its pace this closely, or it is the tail of the same curve."""
_DOUBLING = 1.4
"""Each rise of a buffer that is made anew when full is at least this many times the one before."""
_STRAIGHT = 0.1
"""Under larger swings, a floor counts if it stays within this part of its gain from a straight line."""


class Shape(Enum):
    FLAT = "flat"
    WARM_UP = "warming up"
    PERIODIC = "periodic"
    LEVELLED = "levelled off"
    STEADY = "growing steadily"
    STAIRS = "growing in stairs"
    DOUBLING = "growing by doubling"


class Trend(NamedTuple):
    """Places are on the series' own axis, and rates are per unit of it."""

    shape: Shape
    resolution: float
    """Growth that is slower than this could hide in the series."""
    rate: float = 0.0
    since: float = 0.0
    start: float = 0.0
    """With `end`: where the rate was measured."""
    end: float = 0.0
    regular: bool = True
    """False for a few rises that differ much, which may each have a cause of their own."""

    @property
    def grows(self) -> bool:
        return self.shape in (Shape.STEADY, Shape.STAIRS, Shape.DOUBLING)

    def rate_of(self, x: Floats, y: Floats) -> float:
        """The rate of another series over the same stretch."""
        first, last = np.interp([self.start, self.end], x, y)
        return float((last - first) / (self.end - self.start)) if self.end > self.start else 0.0


def detect(x: Floats, y: Floats, grain: float = 16.0, origin: float = np.inf) -> Trend:
    """`x` rises strictly, at any spacing. Changes of `y` up to `grain` are ignored.

    `origin` is where the run began, for a series that begins later and so has no warm-up of its own.
    """
    if len(x) <= _FEWEST_RISES:
        return Trend(Shape.FLAT, np.inf)
    x, y = _with_gaps_bridged(x, y)
    span = x[-1] - min(x[0], origin)
    warm = x[-1] - _WINDOWS[0] * span
    y = _without_drop(y, int(np.searchsorted(x, warm)))
    floor = np.minimum.accumulate(y[::-1])[::-1]
    above = y - floor
    released = above > max(grain, _TOOTH * np.ptp(y))
    count = _confirmed_length(x, y, released)
    level = np.append(0.0, np.cumsum(_without_jumps(np.diff(floor[:count]), np.diff(x[:count]))))
    slowed = False
    for part in _WINDOWS:
        first = max(int(np.searchsorted(x, x[-1] - part * span, "right")) - 1, 0)
        rises = _rises(level, first, grain)
        if len(rises) < _FEWEST_RISES:
            continue
        shape = _shape(x[:count], level, rises, slowed)
        slowed |= shape is Shape.LEVELLED
        if shape and shape is not Shape.LEVELLED and _is_significant(x, y, level, rises, above):
            return _measured(shape, x[:count], level, rises)
    late = x >= x[-1] - span / 2
    # A floor that still creeps up, or noise on it, could hide this much.
    recent = level[-1] - np.interp(x[count - 1] - span / 4, x[:count], level)
    resolution = float(max(4 * recent, 2 * above[late].max(), _FEWEST_RISES * grain) / span)
    rises = _rises(floor, 0, grain)
    if released[x > warm].any():
        return Trend(Shape.PERIODIC, resolution)
    if len(rises) < _FEWEST_RISES:
        return Trend(Shape.FLAT, resolution)
    early = x[rises[-1]] <= warm
    began, ended = float(x[rises[0] - 1]), float(x[rises[-1]])
    return Trend(Shape.WARM_UP if early else Shape.LEVELLED, resolution, 0.0, began, began, ended)


def _with_gaps_bridged(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Add points to a gap that is most of the series so far, if the pace before it went on across it."""
    slopes, places = np.diff(y) / np.diff(x), [x]
    for gap in np.flatnonzero(np.diff(x) > x[:-1] - x[0]).tolist():
        before = slopes[max(gap - _FEWEST_RISES, 0) : gap]
        paces = np.append(before, slopes[gap])
        if len(before) == _FEWEST_RISES and paces.min() > _SLOWED * paces.max() > 0:
            places.append(np.linspace(x[gap], x[gap + 1], _MANY_RISES)[1:-1])
    filled = np.sort(np.concatenate(places))
    return filled, np.interp(filled, x, y)


def _confirmed_length(x: Floats, y: Floats, released: npt.NDArray[np.bool_]) -> int:
    """The last tooth of a sawtooth looks like growth, so it is left out until its release is overdue."""
    lows = np.flatnonzero(~released)
    teeth = np.flatnonzero(np.diff(lows, prepend=-1) > 1)
    if not len(teeth):
        return len(x)
    ends, starts = lows[teeth], np.append(0, lows)[teeth]
    # A tooth began before it counted as released: at its own pace, as far back as the last release.
    last, tops = np.append(0, ends[:-1]), np.maximum.reduceat(np.where(released, y, -np.inf), starts)
    whole = np.maximum((tops - y[last]) / np.maximum(tops - y[starts], 1), 1)
    longest = np.minimum((x[ends] - x[starts]) * whole, x[ends] - x[last]).max()
    return int(ends[-1]) + 1 if x[-1] - x[ends[-1]] <= _OVERDUE * longest else len(x)


def _without_drop(y: Floats, first: int) -> Floats:
    """Undo one large fall of what was there from `first` on, as when a data set is released."""
    fall = int(np.argmin(np.diff(y))) + 1
    if fall - first >= _FEWEST_RISES and y[fall - 1] - y[fall] > _JUMP * np.ptp(y[first:fall]):
        return np.append(y[:fall], y[fall:] + y[fall - 1] - y[fall])
    return y


def _without_jumps(gains: Floats, spacing: Floats) -> Floats:
    if len(gains) < _FEWEST_RISES:
        return np.zeros(len(gains))
    third = np.argsort(gains)[-_FEWEST_RISES]
    usual = gains[third] * np.maximum(
        spacing / spacing[third], 1
    )  # Steady growth gains more in a longer gap.
    return np.where(gains > _JUMP * usual, usual, gains)


def _rises(level: Floats, first: int, grain: float) -> Indexes:
    """The points after `first` at which the level has gone up by a notable amount."""
    found: list[int] = []
    if first < len(level):
        least = max(grain, (level[-1] - level[first]) / _LEVELS)
        while (first := int(np.searchsorted(level, level[first] + least, "right"))) < len(level):
            found.append(first)
    return np.array(found, np.intp)


def _shape(x: Floats, level: Floats, rises: Indexes, slowed: bool) -> Shape | None:
    """None for rises that are too far apart to belong together. `slowed`: a longer window levelled off."""
    gaps, sizes = np.diff(x[rises]), np.diff(level[np.append(rises[0] - 1, rises)])
    # The least time for which it stood still between two rises, and what the spacing leaves open.
    calms, spacing = x[rises[1:] - 1] - x[rises[:-1]], x[rises] - x[rises - 1]
    waited = x[-1] - x[rises[-1]]
    doubles = (sizes[-2:] >= _DOUBLING * sizes[-3:-1]).all() and gaps[-1] > gaps[-2] and calms[-2:].all()
    if doubles and waited <= _PAUSE * gaps[-1] and gaps[-1] <= _PAUSE**2 * gaps[-2]:
        return Shape.DOUBLING
    # Rises at random moments leave longer gaps than regular ones.
    due = max(_OVERDUE * gaps.max(), gaps.mean() + 4 * gaps.std() * (len(rises) >= _MANY_RISES))
    if waited > min(due, _PAUSE * max(calms.max(), spacing.min())):
        return Shape.LEVELLED
    if calms.max() > max(_PAUSE * np.sort(gaps)[-2], gaps.sum() / 3):
        return None
    marks = rises[[0, len(rises) // 2, -1]]
    early, late = np.diff(level[marks]) / np.diff(x[marks])
    stairs = _stands_still(x, level, rises[0], rises[-1]).mean() > 1 / 3
    few = len(rises) < _MANY_RISES
    if slowed and (late < _EVEN * early or (few and (stairs or early < _EVEN * late))):
        return Shape.LEVELLED
    if late < (_SLOWED_STAIRS if stairs and few else _SLOWED) * early:
        return Shape.LEVELLED
    return Shape.STAIRS if stairs else Shape.STEADY


def _stands_still(x: Floats, level: Floats, first: int, last: int) -> npt.NDArray[np.bool_]:
    """For each interval between two points, whether it gains next to nothing."""
    slopes = (np.diff(level) / np.diff(x))[first:last]
    return slopes < float(_TOOTH * (level[last] - level[first]) / (x[last] - x[first]))


def _is_significant(x: Floats, y: Floats, level: Floats, rises: Indexes, above: Floats) -> bool:
    """The floor of mere noise rises too: by less than the noise, and mostly at the very end."""
    gain, share = level[rises[-1]] - level[rises[0]], np.ptp(x[rises]) / np.ptp(x)
    # With the stretch before, which shows whether this is only the last of many teeth.
    swing = above[x >= x[rises[0] - 1] - min(np.ptp(x[rises]), _WINDOWS[-1] * np.ptp(x))].max()
    if len(rises) < _MANY_RISES:
        # A few samples may meet a cycle at ever higher points, so its earlier swings count too.
        swing = max(swing, np.sort(above)[-_FEWEST_RISES])
    if gain > 2 * swing:
        return bool(len(rises) >= _MANY_RISES or share >= _WINDOWS[-1])
    line = np.interp(x[rises], x[rises[[0, -1]]], level[rises[[0, -1]]])
    straight = np.abs(level[rises] - line).max() <= _STRAIGHT * gain * min(len(rises) / _MANY_RISES, 1) ** 3
    # Points that just miss the bottom of each cycle rise too, by about the way from one point to the next.
    straight &= gain > _OVERDUE * np.median(np.abs(np.diff(y)))
    return bool(straight and share >= _WINDOWS[1] and len(rises) > _FEWEST_RISES)


def _measured(shape: Shape, x: Floats, level: Floats, rises: Indexes) -> Trend:
    later = rises[x[rises] >= x[rises[0]] + np.ptp(x[rises]) / 3]
    start, end = (later if len(later) >= _MANY_RISES // 2 and shape is Shape.STEADY else rises)[[0, -1]]
    rate = float((level[end] - level[start]) / (x[end] - x[start]))
    # It began where the floor last fell behind half of this pace. Larger rises before are warm-up.
    gains, spacing = np.diff(level), np.diff(x)
    stair = np.median(gains[rises - 1]) if _stands_still(x, level, rises[0], end).any() else 0
    lead = np.cumsum(np.minimum(gains, np.maximum(2 * rate * spacing, stair)) - rate / 2 * spacing)
    first = int(np.argmin(np.append(0.0, lead[: start - 1])))
    first -= bool(first and gains[first - 1] > _TOOTH * rate * spacing[first - 1] and not stair)
    since = max(x[first], x[first + 1] - gains[first] / rate)
    sizes = np.diff(level[np.append(rises[0] - 1, rises)])
    regular = shape is not Shape.STAIRS or len(rises) >= _MANY_RISES or sizes.max() <= _PAUSE * sizes.min()
    return Trend(shape, 0.0, rate, float(since), float(x[start]), float(x[end]), bool(regular))
