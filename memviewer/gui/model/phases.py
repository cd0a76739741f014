"""The phases that lie in a range."""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from memviewer.common.palette import cycle
from memviewer.gui.model.axes import Axis, Floats
from memviewer.gui.model.subject import Subject

_MOST_ROWS = 40_000
_SLACK = 2000
"""The rows of several processes are in order of time only roughly."""


class Phase(NamedTuple):
    """All the stretches with one name."""

    name: str
    starts: Floats
    stops: Floats
    colour: str = ""


def phases_between(subject: Subject, axis: Axis, low: float, high: float) -> list[Phase] | None:
    """Those that take longest at a time come first. None when there are too many to tell apart."""
    run, axes = subject.run, subject.axes
    start, stop = 0, run.tables.length("phases")
    if stop > _MOST_ROWS:
        start, stop = (
            bisect_left(range(stop), time, key=lambda row: run.tables.read("phases", row, row + 1)["time"][0])
            for time in axes.convert([low, high], axis, "time") + axes.origin
        )
        if stop - start > _MOST_ROWS:
            return None
    rows = run.rows("phases", max(start - _SLACK, 0), stop + _SLACK)
    rows = rows[rows["process"] == subject.index]
    places = axes.locate(axis, rows["step"], rows["time"])
    rows, places = rows[np.isfinite(places)], places[np.isfinite(places)]
    found = []
    for number, name in enumerate(np.unique(rows["name"])):
        mine = rows["name"] == name
        depth = np.cumsum(np.append(0, np.where(rows["begins"][mine] > 0, 1, -1)))
        # A phase may have begun before the rows that were read, and may not have ended yet.
        change = np.diff(np.concatenate([[0], depth > depth.min(), [0]]))
        edges = np.concatenate([[0], places[mine], [subject.extent(axis)[1]]])
        found.append(Phase(run.text(name), edges[change > 0], edges[change < 0], cycle(number)))
    return sorted(found, key=lambda phase: -float(np.max(phase.stops - phase.starts, initial=0)))
