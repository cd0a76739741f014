"""Find the places in the holder tree where memory piles up, and what it is made of."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from memviewer.analysis.common.finding import Kind
from memviewer.analysis.leaks.evidence import sites
from memviewer.analysis.leaks.history import History, Track
from memviewer.analysis.leaks.trend import Trend, classify
from recorder.format.objects import UNREAD_BOUND

_MANY_NUMBERS = 14
"""A list that gains this many at each step holds data, not a learning curve."""
_AS_LARGE = 0.75
_APPENDS = re.compile(r"\b(cat|concat|concatenate)\(\s*[\[(][^\])]+,")
"""As in `torch.cat([past, new])`, where the result goes by another name."""


class Growth:
    """A holder whose own content changes: a list that gets longer, not the object that has the list."""

    def __init__(self, track: Track, trend: Trend) -> None:
        self.track, self.trend = track, trend
        self.rate = self.rate_of("retained_bytes")
        """Bytes per step, or per second."""
        self.size = int(track["retained_bytes"][-1])

    def rate_of(self, *columns: str) -> float:
        return sum(self.trend.rate(self.track.x, self.track[column]) for column in columns)

    def share(self, *columns: str) -> float:
        return self.rate_of(*columns) / self.rate if self.rate > 0 else 0.0

    @property
    def since(self) -> float:
        """A holder that grew from its first row on may have begun before it."""
        track = self.track
        if self.trend.since > track.x[0] + 0.5 or self.rate <= 0:
            return self.trend.since
        return float(max(track.x[0] - track["retained_bytes"][0] / self.rate, track.before))

    @property
    def _halfway(self) -> float:
        return float(self.track.x[(self.trend.start + len(self.track.x) - 1) // 2])

    @property
    def gains_items(self) -> bool:
        return self.track.gain("items", self._halfway) > 0

    @cached_property
    def filling(self) -> Track | None:
        """The container that gains items: this one or, where it has all its buffers by now, those."""
        return next((track for track in self.trail if track.gain("items", self._halfway) > 0), None)

    @cached_property
    def bound(self) -> int | None:
        """In items of `filling`, or `UNREAD_BOUND`."""
        if (track := self.filling) is None or (bound := int(track.last["bound"])) < 0:
            return None
        if bound == UNREAD_BOUND:
            return bound
        known = track.rows[(track.rows["bound"] > 0) & (track.rows["items"] > 0)]
        if not 0 < track.last["items"] <= 2 * bound:
            return None
        # A limit that rises with the length is none.
        earlier = known[len(known) // 2 - (len(known) == 2)]
        return None if bound / earlier["bound"] > np.sqrt(track.last["items"] / earlier["items"]) else bound

    @property
    def keeps_old(self) -> bool:
        """False when all that it holds is recent, as for a batch that gets longer."""
        track, history = self.track, self.track.history
        if track.rows["chained"][-3:].max() == 1:
            return True
        if track.last["items"] < 0 and self._appended_to:
            return True
        oldest = int(track.last["oldest_step"])
        if oldest >= 0 and history.by_step:
            return bool(oldest <= (self.since + track.x[-1]) / 2)
        return bool(track.last["items"] >= 0 or any(child.multiplies for child in track.children))

    @property
    def _appended_to(self) -> bool:
        """Made by joining, and larger by the same amount at every step, as no length of an input is."""
        slopes = np.diff(self.track["retained_bytes"]) / np.maximum(np.diff(self.track.x), 1e-9)
        even = np.allclose(slopes[1:], self.rate, rtol=0.05)
        return even and any(_APPENDS.search(site.source or "") for site in sites([self.track])[:1])

    @cached_property
    def kind(self) -> Kind:
        if self.track.origin in ("cycle", "grad-cycle"):
            return Kind.REFERENCE_CYCLE
        if self.share("pinned_bytes") >= 0.6:
            return Kind.VIEW_PINS_STORAGE
        unwalked = self.rate_of("attached") > 0 and self.rate_of("nodes") <= 0
        if unwalked or self.share("saved_bytes", "node_bytes") >= 0.2:
            return Kind.RETAINED_GRAPH
        return (
            Kind.TENSOR_ACCUMULATION
            if self.share("tensor_bytes") > 0.3 or self._only_tensors
            else Kind.PYTHON_HEAP
        )

    @property
    def _only_tensors(self) -> bool:
        return self.rate_of("tensors") > 0 and self.rate / self.rate_of("tensors") < 1000

    @property
    def only_numbers(self) -> bool:
        """A learning curve: floats, records of floats, or detached one-element tensors."""
        lists = [track for track in self.trail if track.type in ("list", "deque")]
        if any(self._numbers_per_turn(track) >= _MANY_NUMBERS for track in lists):
            return False
        scalars = min(self.rate_of("tensor_bytes"), 8 * self.rate_of("tensors"))
        records = self._only_tensors and self.share("tensor_bytes") < 0.1 and self.rate_of("attached") <= 0
        return records or self.rate_of("number_bytes") + scalars >= 0.7 * self.rate

    def _numbers_per_turn(self, track: Track) -> float:
        span = self.track.x[-1] - self.track.x[self.trend.start]
        gain = track.gain("items", self.track.x[self.trend.start]) / max(span, 1)
        return float(gain / max(self.track.last["objects"], 1)) if track.history.by_step else 0.0

    @cached_property
    def trail(self) -> list[Track]:
        """From here down to where most of the memory is."""
        trail = [self.track]
        while inner := [child for child in trail[-1].children if child.multiplies]:
            largest = max(inner, key=lambda child: child.rows["retained_bytes"].max())
            if 2 * largest.rows["retained_bytes"].max() < trail[-1].rows["retained_bytes"].max():
                break
            trail.append(largest)
        # The inside of a library's objects means nothing to the user.
        return trail[:2] if self.track.origin == "library" and self.kind == Kind.PYTHON_HEAP else trail


def _trend(track: Track) -> Trend:
    """An estimate from some items wanders. While they stay as large, their exact count shows the trend."""
    sizes, items = track["retained_bytes"], track["items"]
    trend = classify(track.x, sizes)
    if trend.shape in ("growing", "flat") or track.last["estimated"] != 1 or np.diff(items).min() < 0:
        return trend
    counted = classify(track.x, items, noise=0.5)
    early, late = np.array_split((sizes / np.maximum(items, 1))[counted.start :], 2)
    return counted if counted.shape == "growing" and late.mean() >= _AS_LARGE * early.mean() else trend


def growths(history: History) -> Iterator[Growth]:
    for track in history.tracks:
        if track.multiplies and track.parent is not None:
            continue
        sizes = track["retained_bytes"]
        trend = _trend(track)
        if trend.shape == "flat" or track.origin == "cycle":
            continue
        if trend.shape == "sawtooth":
            if track.last["items"] >= 0 and np.diff(track["items"]).min() < -1:
                yield Growth(track, trend)
            continue
        since = float(track.x[trend.start])
        gain = track.gain("retained_bytes", since)
        inner = sum(max(c.gain("retained_bytes", since), 0) for c in track.children if not c.multiplies)
        growth = Growth(track, trend)
        # An estimate of a full buffer wanders, as other items are looked at.
        wanders = track.last["estimated"] == 1 and not growth.gains_items and gain < sizes[-1] / 4
        if gain > 0 and gain - inner >= 0.3 * gain and not wanders:
            yield growth
