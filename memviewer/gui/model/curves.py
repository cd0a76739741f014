"""Values along the axis, and how they are read from a run and merged into pixels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from memviewer.analysis.peak import with_mapped
from memviewer.gui.model.axes import Axis, Floats
from memviewer.gui.model.subject import WHOLE_POINTS, Subject
from memviewer.store.core.run import Series


class Points(NamedTuple):
    """In order of `x`. Where rows were merged, `low` and `high` span them."""

    x: Floats
    low: Floats
    high: Floats

    @classmethod
    def of(cls, x: Any, values: Any) -> Points:
        order = np.argsort(x, kind="stable")
        values = np.asarray(values, float)[order]
        return cls(np.asarray(x, float)[order], values, values)

    def take(self, which: Any) -> Points:
        return Points(self.x[which], self.low[which], self.high[which])

    def at(self, x: Any) -> Floats:
        return np.asarray(np.interp(x, self.x, self.high))

    def cut(self, low: float, high: float, held: bool = False) -> Points:
        """The points in a range, and where the line crosses its ends. `held` values last until the next."""
        first, last = np.searchsorted(self.x, low), np.searchsorted(self.x, high, "right")
        if last == 0 or first == len(self.x):
            return self.take(slice(0))
        wider = self.take(slice(max(first - 1, 0), last + 1))
        part = Points(wider.x.copy(), wider.low.copy(), wider.high.copy())
        for edge, end, outside, before in ((low, 0, first > 0, 0), (high, -1, last < len(self.x), -2)):
            if outside:
                part.x[end] = edge
                part.low[end] = part.high[end] = wider.high[before] if held else wider.at(edge)
        return part

    def merged(self, low: float, high: float, columns: int) -> Points:
        """At most one point for each of `columns`, with the extremes kept."""
        if len(self.x) <= columns:
            return self
        column = np.minimum(((self.x - low) * (columns / (high - low))).astype(int), columns - 1)
        starts = np.flatnonzero(np.diff(column, prepend=-1))
        return Points(
            self.x[starts], np.minimum.reduceat(self.low, starts), np.maximum.reduceat(self.high, starts)
        )

    def heights(self, low: float, high: float, columns: int, held: bool = False) -> Floats:
        """The highest value in each of `columns`, and 0 where there is none."""
        centres = low + (np.arange(columns) + 0.5) * ((high - low) / columns)
        if held:
            result = np.append(0, self.high)[np.searchsorted(self.x, centres, "right")]
        else:
            result = np.interp(centres, self.x, self.high, left=0, right=0)
        inside = self.take(slice(np.searchsorted(self.x, low), np.searchsorted(self.x, high, "right")))
        column = np.minimum(((inside.x - low) * (columns / (high - low))).astype(int), columns - 1)
        starts = np.flatnonzero(np.diff(column, prepend=-1))
        if len(starts):
            result[column[starts]] = np.maximum(
                result[column[starts]], np.maximum.reduceat(inside.high, starts)
            )
        return np.asarray(result)


NO_POINTS = Points.of([], [])


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    points: Points
    style: str = "line"
    """`line`, `dashed`, `estimate`, `samples` (a line with dots), `dots`, `limit`, `layer` (the top of an
    area), `share` (hatched over the layers), or `total` (their outline)."""
    unit: str = "bytes"
    term: str = ""
    """Its entry in the glossary, if that is not its label."""
    known: Floats | None = None
    """Where its values were measured, if only at some of its points."""


@dataclass(frozen=True)
class Lane:
    key: str
    title: str
    curves: list[Curve] = field(default_factory=list)
    empty: str = ""
    """Why it has no curves, if it has none."""
    weight: int = 2
    held: bool = False
    """Values last until the next point, as after events."""
    erratic: bool = False
    """Its points say nothing of the values between them."""
    ending: str = ""
    """Why its first curve ends before the run does."""

    def tidied(self) -> Lane:
        """Without curves that have no points, and layers that add nothing."""
        kept, below = [], None
        for curve in self.curves:
            if not len(curve.points.x):
                continue
            if curve.style == "layer":
                if not np.any(curve.points.high > (0 if below is None else below.at(curve.points.x) + 0.5)):
                    continue
                below = curve.points
            kept.append(curve)
        return replace(self, curves=kept)

    def read(self, x: float) -> dict[str, tuple[float, bool]]:
        """Each curve's value at `x`, and whether that is exact rather than merged or interpolated."""
        values, below = {}, 0.0
        for curve in self.curves:
            points = curve.points
            index = max(int(np.searchsorted(points.x, x, "right")) - 1, 0)
            exact = points.x[index] == x and points.low[index] == points.high[index]
            merged = points.low[index] != points.high[index]
            if x < points.x[0] or ((curve.style == "dots" or self.erratic) and not exact):
                continue
            value = float(points.high[index] if merged or self.held else points.at(x))
            if curve.style == "layer":
                value, below = max(value - below, 0), max(value, below)
            if curve.known is not None:
                exact = x in curve.known
            exact = exact and curve.style != "estimate"
            held = self.held and not merged and curve.style != "estimate"
            values[curve.label] = value, bool(exact) or curve.style == "limit" or held
        return values


@dataclass(frozen=True)
class Reader:
    """Reads a subject's columns: finely within `between`, and coarsely around it."""

    subject: Subject
    axis: Axis
    between: tuple[float, float] | None = None
    points: int = WHOLE_POINTS

    def column(self, table: str, column: str, key: str | None = None) -> Points:
        subject = self.subject
        whole = subject.whole(table, column, key)

        def place(series: Series) -> Points:
            mapped = column == "tensor_peak_bytes"
            return self.place(with_mapped(subject.run, subject.index, series) if mapped else series)

        coarse = place(whole)
        unmerged = len(whole.step) < WHOLE_POINTS / 8 and np.array_equal(whole.low, whole.high)
        if self.between is None or unmerged:
            return coarse
        return spliced(coarse, place(subject.run.series(table, column, subject.index, key, **self.window)))

    @property
    def window(self) -> dict[str, Any]:
        """`between` as the store takes it."""
        (low, high), origin = self.between or (-np.inf, np.inf), self.subject.axes.origin
        between = (low + origin, high + origin) if self.axis == "time" else (np.floor(low), np.ceil(high))
        return {"between": between, "axis": self.axis, "points": self.points}

    def place(self, series: Series) -> Points:
        x = self.subject.axes.locate(self.axis, series.step, series.time)
        if self.axis == "step":
            # The first row of a step ends it. Any further ones come from a timer.
            x = np.where(np.diff(series.step, prepend=0) > 0, series.step, x)
        return Points(np.maximum.accumulate(x), series.low, series.high)

    def sampled(self, samples: Any, values: Any) -> Points:
        """The known values among those of some deep samples."""
        numbers, values = self.subject.samples["sample"], np.asarray(values, float)
        known = np.isin(samples, numbers) & (values >= 0)
        order = np.argsort(numbers)
        rows = order[np.searchsorted(numbers[order], np.asarray(samples)[known])]
        return Points.of(self.subject.sample_places(self.axis)[rows], values[known])


def spliced(coarse: Points, fine: Points) -> Points:
    if not len(fine.x):
        return coarse
    # The coarse point just before covers rows that the fine ones show, so its extremes would show twice.
    before = int(np.searchsorted(coarse.x, fine.x[0]))
    if before > 1 and coarse.low[before - 1] != coarse.high[before - 1]:
        before -= 1
    parts = (coarse.take(slice(before)), fine, coarse.take(coarse.x > fine.x[-1]))
    return Points(*map(np.concatenate, zip(*parts, strict=True)))
