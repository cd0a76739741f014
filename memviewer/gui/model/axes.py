"""Positions on the three axes: steps, seconds since the start, and allocator events."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from memviewer.store.allocator import Trace
from memviewer.store.core.run import Series

Axis = Literal["step", "time", "event"]
Floats = npt.NDArray[np.float64]

WITHIN = 0.999
"""What happens after step n and before the next ends lies at most this far past n."""
_KNOTS = 4000


class Axes:
    """Maps between the axes of one process. On long runs it is as fine as a few thousand points allow."""

    def __init__(self, origin: float, end: float, steps: int, ends: Series, trace: Trace | None) -> None:
        """`ends` has the rows that ended a step."""
        self.origin = origin
        self._steps = np.maximum.accumulate(np.concatenate([[0], ends.step, [steps + WITHIN]]))
        self._seconds = np.maximum.accumulate(np.concatenate([[origin], ends.time, [end]])) - origin
        self._events: dict[str, tuple[Floats, Floats]] = {}
        self.windows = trace.windows if trace else []
        if trace is not None:
            self._learn_events(trace)

    def _learn_events(self, trace: Trace) -> None:
        share = max(_KNOTS // len(self.windows), 2)
        parts = [trace.series(window.start, window.stop, share) for window in self.windows]
        event, step, time = (
            np.concatenate([getattr(p, name) for p in parts]) for name in ("event", "step", "time")
        )
        last = trace.events(trace.length - 1, trace.length)
        event, time = np.append(event, trace.length - 1), np.append(time, last["time"])
        if (known := np.isfinite(time)).any():
            self._events["time"] = (
                np.maximum.accumulate(time[known]) - self.origin,
                event[known].astype(float),
            )
        if step.max() >= 0:
            steps, first = np.unique(np.maximum.accumulate(np.append(step, last["step"])), return_index=True)
            stops = np.append(event[first[1:]] - (1 - WITHIN), trace.length - 1)
            places, events = np.column_stack([steps, steps + WITHIN]), np.column_stack([event[first], stops])
            self._events["step"] = places.ravel(), events.ravel()

    def locate(self, axis: Axis, step: Any, time: Any) -> Floats:
        """Where things lie that happened at `time`, after `step` steps. NaN where that is unknown."""
        seconds = np.asarray(time, float) - self.origin
        if axis == "step":
            step = np.maximum(step, 0)
            part = np.nan_to_num(np.interp(seconds, self._seconds, self._steps) - step)
            return np.asarray(step + np.clip(part, 0, WITHIN))
        return seconds if axis == "time" else self.convert(seconds, "time", "event")

    def convert(self, x: Any, source: Axis, target: Axis) -> Floats:
        if source == target:
            return np.asarray(x, float)
        if "event" not in (source, target):
            knots = (self._steps, self._seconds) if source == "step" else (self._seconds, self._steps)
        elif target == "event" and source in self._events:
            knots = self._events[source]
        elif target in self._events:
            knots = self._events[target][::-1]
        else:
            return np.full(np.shape(x), np.nan)
        return np.asarray(np.interp(x, *knots))

    def event_at(self, axis: Axis, x: float) -> int | None:
        """The event at a position, if allocations were traced there."""
        for window in self.windows:
            first, last = self.convert([window.start, window.stop - 1], "event", axis)
            if first <= x <= last:
                return min(max(round(float(self.convert(x, axis, "event"))), window.start), window.stop - 1)
        return None
