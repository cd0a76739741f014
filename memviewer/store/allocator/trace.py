"""The allocation events of one process and device."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from memviewer.store.allocator.fold import ACTIVE_SIGN, ALLOCATED_SIGN, RESERVED_SIGN, Ints, by_action, fold
from memviewer.store.allocator.live import BlockIndex, LiveBlocks
from memviewer.store.allocator.ranges import merged_ranges, within
from memviewer.store.allocator.track import DeviceRows
from memviewer.store.core.tables import Rows
from recorder.format.allocator import Action

_BUCKET = 64
_CHUNK = 65_536
_KEPT_INDEXES = 3
"""One takes about 10 MB for a state of 100,000 blocks and the events after it."""
_ADDS = (ACTIVE_SIGN > 0) | (RESERVED_SIGN > 0)
_OPENING = by_action(BEGIN=1, RESTATE=1).astype(bool)


class EventSeries(NamedTuple):
    """Bytes after each event. Where events were merged, `event` is the first and the rest span them."""

    event: Ints
    step: Ints
    time: npt.NDArray[np.float64]
    allocated_low: Ints
    allocated_high: Ints
    reserved_low: Ints
    reserved_high: Ints
    """Says nothing on `cpu`, whose allocator reserves no segments."""
    peak_event: Ints
    """The event that reached `allocated_high`."""

    def merged(self, starts: Ints) -> EventSeries:
        """One point for each run of points that begins at one of `starts`."""
        high = np.maximum.reduceat(self.allocated_high, starts)
        counts = np.diff(np.append(starts, len(self.event)))
        peaks = np.flatnonzero(self.allocated_high == np.repeat(high, counts))
        return EventSeries(
            self.event[starts],
            self.step[starts],
            self.time[starts],
            np.minimum.reduceat(self.allocated_low, starts),
            high,
            np.minimum.reduceat(self.reserved_low, starts),
            np.maximum.reduceat(self.reserved_high, starts),
            self.peak_event[peaks[np.searchsorted(peaks, starts)]],
        )

    def part(self, start: int, stop: int) -> EventSeries:
        return EventSeries(*(column[start:stop] for column in self))  # type: ignore[arg-type]


_NONE = np.zeros(0, np.int64)
_EMPTY = EventSeries(_NONE, _NONE, np.zeros(0), _NONE, _NONE, _NONE, _NONE, _NONE)


class _Resume(NamedTuple):
    """The running totals before a row."""

    row: int
    event: int
    allocated: int
    reserved: int


class Trace(DeviceRows):
    """Events are numbered from 0 through all windows. Ranges are half open. Any thread may call."""

    def __init__(self, read: Callable[[int, int], Rows]) -> None:
        super().__init__(read)
        self.length = 0
        self.address_ranges = (_NONE, _NONE)
        """Starts and ends of the parts of the address space that were ever in use."""
        self._resumes = [_Resume(0, 0, 0, 0)]
        self._states = [(0, 0)]
        """For each full state: the events before it, and its first row."""
        self._stretches: list[tuple[int, int]] = []
        """For each stretch of events with no state between them: its first event and its first row."""
        self._begins = [0]
        self._buckets = [_EMPTY]
        self._indexes: dict[int, BlockIndex] = {}
        """By the number of the full state that each begins with. The last used comes last."""
        self._lock = threading.Lock()

    def _index(self, rows: Rows, first: int) -> None:
        action = rows["action"]
        events = np.flatnonzero(action < Action.BEGIN)
        for row in np.flatnonzero(_OPENING[action]).tolist():
            before = self.length + int(np.searchsorted(events, row))
            self._states.append((before, first + row))
            if action[row] == Action.BEGIN and before > self._begins[-1]:
                self._begins.append(before)
        for index in np.flatnonzero(np.diff(events, prepend=-2) > 1).tolist():
            self._stretches.append((self.length + index, first + int(events[index])))
        self._cover(rows)
        series, resume = _levels(rows, self._resumes[-1])
        self._resumes.append(resume)
        if len(events):
            with self._lock:
                self._buckets.append(series.merged(np.arange(0, len(events), _BUCKET)))
        self.length = resume.event

    def _cover(self, rows: Rows) -> None:
        adds = _ADDS[rows["action"]]
        start = rows["address"][adds]
        stop = start + rows["size"][adds]
        starts, stops = self.address_ranges
        if (new := ~within(start, stop, starts, stops)).any():
            self.address_ranges = merged_ranges(np.append(starts, start[new]), np.append(stops, stop[new]))

    @property
    def windows(self) -> list[range]:
        """The stretches in which no event is missing. An unknown number is missing between them."""
        length = self.length
        edges = [begin for begin in self._begins if begin < length]
        return [range(*pair) for pair in zip(edges, [*edges[1:], length], strict=False)]

    def _row_of(self, event: int) -> int:
        first, row = self._stretches[bisect_right(self._stretches, (event, self.row_count)) - 1]
        return row + event - first

    def events(self, start: int, stop: int) -> Rows:
        """Rows of the table `allocator_events`."""
        start, stop = max(start, 0), min(stop, self.length)
        if start >= stop:
            return self.rows(0, 0)
        rows = self.rows(self._row_of(start), self._row_of(stop - 1) + 1)
        return rows if len(rows) == stop - start else rows.compress(rows["action"] < Action.BEGIN)

    def content(self, event: int, *, before: bool = False) -> Rows:
        """The folded state after an event, or just before it."""
        _, first = self._states[self._state_before(event)]
        return fold(self.rows(first, self._row_of(event) + (not before)))

    def at(self, event: int) -> tuple[Rows, LiveBlocks]:
        """The rows of the segments, and the blocks, after an event. Fast near an event asked for before."""
        number, stop = self._state_before(event), self._row_of(event) + 1
        (_, first), *later = self._states[number : number + 2]
        index = self._indexes.get(number)
        if index is None or first + index.length < stop:
            # One look reads no further than it must. After a second, more are likely.
            end = stop if index is None else later[0][1] if later else self.row_count
            index = BlockIndex(self.rows(first, end))
        with self._lock:
            others = [item for item in self._indexes.items() if item[0] != number]
            self._indexes = dict([*others, (number, index)][-_KEPT_INDEXES:])
        return index.after(stop - first)

    def _state_before(self, event: int) -> int:
        if not 0 <= event < self.length:
            raise IndexError(f"no event {event} in a trace of {self.length}")
        return bisect_right(self._states, (event, self.row_count)) - 1

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, Rows | None, Rows]]:
        """A range in bounded parts: the first event's number, the state before it, and the events.

        The state is given only where the range or a window begins.
        """
        for window in self.windows:
            first, last = max(start, window.start), min(stop, window.stop)
            for at in range(first, last, _CHUNK):
                state = self.content(at, before=True) if at == first else None
                yield at, state, self.events(at, min(at + _CHUNK, last))

    def _all_buckets(self) -> EventSeries:
        with self._lock:
            if len(self._buckets) > 1:
                self._buckets = [EventSeries(*map(np.concatenate, zip(*self._buckets, strict=True)))]
            return self._buckets[0]

    def series(self, start: int = 0, stop: int | None = None, points: int = 2000) -> EventSeries:
        """Allocated and reserved bytes over a range, merged to at most `points` so that extremes survive.

        The ends of a long range are widened by a few events.
        """
        start, stop = max(start, 0), self.length if stop is None else min(stop, self.length)
        if start >= stop:
            return _EMPTY
        if stop - start < _BUCKET * points:
            resume = self._resumes[bisect_right(self._resumes, start, key=lambda at: at.event) - 1]
            series, _ = _levels(self.rows(resume.row, self._row_of(stop - 1) + 1), resume)
            series = series.part(start - resume.event, stop - resume.event)
        else:
            series = self._all_buckets()
            first, last = np.searchsorted(series.event, [start, stop - 1], "right").tolist()
            series = series.part(first - 1, last)
        if len(series.event) <= points:
            return series
        edges = start + np.arange(points) * (stop - start) // points
        return series.merged(np.unique(np.searchsorted(series.event, edges, "right") - 1))

    def event_at(self, axis: str, value: float) -> int | None:
        """The last event whose `step` or `time` is at most `value`."""
        buckets = self._all_buckets()
        earlier = np.flatnonzero(getattr(buckets, axis) <= value)
        if not len(earlier):
            return None
        first = int(buckets.event[earlier[-1]])
        return first + int(np.flatnonzero(self.events(first, first + _BUCKET)[axis] <= value)[-1])


def _levels(rows: Rows, before: _Resume) -> tuple[EventSeries, _Resume]:
    """The totals after each event among `rows`, and after the last row."""
    action, size = np.ascontiguousarray(rows["action"]), np.ascontiguousarray(rows["size"])
    openings = np.flatnonzero(_OPENING[action])
    counts = np.diff(np.concatenate([[0], openings, [len(rows)]]))
    totals = []
    for sign, start in ((ALLOCATED_SIGN, before.allocated), (RESERVED_SIGN, before.reserved)):
        running = np.cumsum(sign[action] * size)
        totals.append(running - np.repeat(np.append(-start, running[openings]), counts))
    is_event = action < Action.BEGIN
    allocated, reserved = (total[is_event] for total in totals)
    event = before.event + np.arange(len(allocated))
    step, time = rows["step"][is_event], rows["time"][is_event]
    after = _Resume(before.row + len(rows), before.event + len(event), int(totals[0][-1]), int(totals[1][-1]))
    return EventSeries(event, step, time, allocated, allocated, reserved, reserved, event), after
