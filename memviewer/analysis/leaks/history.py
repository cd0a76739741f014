"""Deep samples that can be compared with each other, and each holder's sizes across them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from memviewer.analysis.leaks.trend import Floats
from memviewer.store.core.run import Process, Run
from memviewer.store.core.tables import Rows

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 240
_MOST_PAUSES = 8
_LAST_LOOKS = ("exit", "error")
STRAY = ("cycle", "grad-cycle", "loop", "unknown")
"""Origins of holders that only a census finds."""


class Track:
    """One path through the samples of a history, from where it first shows. Absent means empty."""

    def __init__(self, history: History, rows: Rows, places: Any) -> None:
        sound = _unspoiled(rows, history.samples["complete"][places] == 0)
        rows, places = rows[sound], places[sound]
        self.history, self.rows = history, rows
        self.last = rows[-1]
        self.path, self.name, self.type, self.origin = (
            history.run.text(self.last[column]) for column in ("path", "name", "type", "origin")
        )
        self.parent: Track | None = None
        self.children: list[Track] = []
        samples = history.samples
        known = np.arange(len(samples)) >= places[0]
        # A sample that could not have found it says nothing about it.
        known &= samples["complete"] != 0
        known &= samples["census"] == 1 if self.origin in STRAY else True
        known[places] = True
        # A container that first shows with one item was empty before.
        known[max(places[0] - 1, 0)] |= rows["items"][0] == 1
        # At the end the functions have returned, and the program may have tidied up.
        if history.has_last_look and len(rows) > 1:
            sizes = rows["retained_bytes"]
            known[-1] = places[-1] == len(samples) - 1 and sizes[-1] >= sizes[-2]
            if places[-1] == len(samples) - 1 and not known[-1]:
                self.rows, self.last, places = rows[:-1], rows[-2], places[:-1]
        self._indexes = np.flatnonzero(known)
        self._places = np.searchsorted(self._indexes, places)
        self.x: Floats = history.x[self._indexes]
        self.before = float(history.x[places[0] - 1]) if places[0] else 0.0
        """When it was last not there, or not worth a row."""

    def __getitem__(self, column: str) -> Floats:
        values = np.zeros(len(self.x))
        values[self._places] = np.maximum(self.rows[column], 0)
        return values

    def gain(self, column: str, since: float) -> float:
        values = self[column]
        return float(values[-1] - values[min(int(np.searchsorted(self.x, since)), len(values) - 1)])

    @cached_property
    def multiplies(self) -> bool:
        """Whether it stands for a changing number of objects, as the items of a list do."""
        return bool(np.ptp(self.rows["objects"]) >= 2) or (self.parent is not None and self.parent.multiplies)

    @property
    def root(self) -> Track:
        return self.parent.root if self.parent else self

    def below(self) -> Iterator[Track]:
        yield self
        for child in self.children:
            yield from child.below()


def _unspoiled(rows: Rows, cut_short: Any) -> Any:
    """A search that met its deadline makes a container look emptier, though it has gained items."""
    sizes, items = (
        np.append(0, np.maximum.accumulate(rows[name])[:-1]) for name in ("retained_bytes", "items")
    )
    return ~(cut_short & (rows["items"] > items) & (rows["retained_bytes"] < sizes))


class History:
    def __init__(self, run: Run, process: Process, samples: Rows, by_step: bool) -> None:
        if len(samples) > _MOST_SAMPLES:
            samples = samples[np.linspace(0, len(samples) - 1, _MOST_SAMPLES).round().astype(int)]
        self.run, self.process, self.samples, self.by_step = run, process, samples, by_step
        """Without `by_step`, `x` is in seconds."""
        self.x: Floats = (samples["step"] if by_step else samples["time"] - process.began).astype(np.float64)
        self.has_last_look = len(samples) > 1 and run.text(samples["trigger"][-1]) in _LAST_LOOKS

    @cached_property
    def tracks(self) -> list[Track]:
        rows = self.run.table("holders", self.process.index)
        rows = rows[np.isin(rows["sample"], self.samples["sample"])]
        path_of = {
            (sample, holder): path for sample, holder, path in rows[["sample", "holder", "path"]].tolist()
        }
        rows = rows[np.argsort(rows["path"], kind="stable")]
        tracks = {}
        for own in np.split(rows, np.flatnonzero(np.diff(rows["path"])) + 1) if len(rows) else ():
            own = own[np.unique(own["sample"], return_index=True)[1]]
            tracks[int(own["path"][0])] = Track(
                self, own, np.searchsorted(self.samples["sample"], own["sample"])
            )
        for track in tracks.values():
            parent = tracks.get(path_of.get((int(track.last["sample"]), int(track.last["parent"])), -1))
            # A longer path each time, so that a damaged file cannot make a loop.
            if parent is not None and len(parent.path) < len(track.path):
                track.parent = parent
                parent.children.append(track)
        return list(tracks.values())

    def total(self, *columns: str) -> Floats:
        """The sum over all roots that every sample looks at."""
        total = np.zeros(len(self.x))
        for track in self.tracks:
            if track.parent is None:
                total += np.interp(self.x, track.x, sum(track[column] for column in columns), left=0.0)
        return total

    def per_second(self, rate: float) -> float | None:
        """From a rate on `x`, at the pace of the later half."""
        if not self.by_step:
            return rate
        late = self.samples[len(self.samples) // 2 : len(self.samples) - self.has_last_look]
        seconds = float(np.ptp(late["time"])) if len(late) else 0.0
        return rate * float(np.ptp(late["step"])) / seconds if seconds > 0 else None


def with_trigger(run: Run, samples: Rows, *triggers: str) -> Rows:
    numbers = [number for number in np.unique(samples["trigger"]) if run.text(number) in triggers]
    return samples[np.isin(samples["trigger"], numbers)]


def histories(run: Run, process: Process) -> tuple[History, History, list[History]]:
    """The samples at the ends of steps; those just before backward; and those of the latest pauses."""
    samples = run.table("samples", process.index)
    samples = samples[np.unique(samples["sample"], return_index=True)[1]]
    stepped = with_trigger(run, samples[samples["step"] > 0], "step", *_LAST_LOOKS)
    stepped = stepped[np.unique(stepped["step"], return_index=True)[1]]
    timed = with_trigger(run, samples, "timer", "manual", *_LAST_LOOKS)
    # Before the first step programs load their data, which says nothing once they have gone on.
    steps, counts = np.unique(timed["step"][timed["step"] >= min(process.steps, 1)], return_counts=True)
    pauses = steps[counts >= _FEWEST_SAMPLES][::-1][:_MOST_PAUSES]
    return (
        History(run, process, stepped, by_step=True),
        History(run, process, with_trigger(run, samples, "backward"), by_step=True),
        [History(run, process, timed[timed["step"] == step], by_step=False) for step in pauses],
    )
