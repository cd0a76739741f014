"""The lanes under the overview strip and the ruler."""

from __future__ import annotations

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QScrollArea, QVBoxLayout, QWidget

from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.curves import Lane
from memviewer.gui.model.lanes import fragmentation_lane, fragmentation_now, read_lanes
from memviewer.gui.model.layouts import moment_at
from memviewer.gui.model.state import View
from memviewer.gui.timeline.lane import LaneTrack, Readings
from memviewer.gui.timeline.overview import Overview
from memviewer.gui.timeline.ruler import Ruler
from memviewer.gui.widgets.controls import UNLIMITED, column
from memviewer.gui.widgets.feed import Feed

Stretch = tuple[float, float] | None
Exact = dict[str, dict[float, Readings]]


_POINTS = 2600
_WIDEST = 4
"""What was read serves until it is this many times as wide as the range in view."""


def _stretch_to_read(view: View, last: Stretch) -> Stretch:
    """A range around the visible one: `last`, while that is wide and fine enough."""
    (low, high), end = view.range, view.extent[1]
    width = high - low
    if width > 0.45 * end:
        return None
    if last is not None and last[0] <= low and high <= last[1] and last[1] - last[0] <= _WIDEST * width:
        return last
    return low - 0.55 * width, high + 0.55 * width


def _shown(view: View) -> tuple[object, ...]:
    return view.subject, view.others, view.axis, view.holder


def _read_exactly(view: View) -> Exact:
    exact: Exact = {}
    reach = 0.05 if view.axis == "time" else 1
    for x in {view.cursor, *(view.span or ())}:
        for lane in read_lanes(view, (x - reach, x + reach), 200):
            exact.setdefault(lane.key, {})[x] = lane.read(x)
    return exact


def _trend_inputs(view: View) -> object:
    subject = view.subject
    wanted = view.axis == "event" or view.panel in ("fragmentation", "ledger", "timeline")
    return wanted and (subject.key, view.axis, len(subject.samples))


def _read_trend(view: View) -> Lane | None:
    return fragmentation_lane(view) if _trend_inputs(view) else None


class Timeline(QWidget):
    def __init__(self, session: OpenRuns) -> None:
        super().__init__()
        self._state = session.state
        self.tracks: dict[str, LaneTrack] = {}
        self.ruler, self.overview = Ruler(session), Overview(session)
        self._exact: Exact = {}
        self._stretch: Stretch = None
        self._measures: dict[float, Readings] = {}
        self._read: list[Lane] = []
        self._trend: Lane | None = None
        self._lanes = QVBoxLayout(body := QWidget())
        self._lanes.setContentsMargins(0, 0, 0, 0)
        self._lanes.setSpacing(0)
        scroll = QScrollArea()
        scroll.setWidgetResizable(True)
        scroll.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        scroll.setWidget(body)
        scroll.setAccessibleName("Timeline")
        column(self.overview, self.ruler, scroll, inside=self)
        self.setFocusProxy(scroll)
        for key, by in (("Left", -1), ("Right", 1)):
            arrow = QShortcut(QKeySequence(key), self)
            arrow.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
            arrow.activated.connect(partial(self._state.step, by))
        Feed(
            self,
            session,
            self._inputs,
            self._load,
            self._present,
            self._failed,
        )
        Feed(
            self,
            session,
            lambda v: (*_shown(v), v.cursor, v.span),
            _read_exactly,
            self._annotate,
            self._failed,
        )
        Feed(self, session, _trend_inputs, _read_trend, self._present_trend, self._failed)
        Feed(
            self,
            session,
            self._measure_inputs,
            partial(self._measure, session),
            self._measured,
            lambda _: None,
        )

    def _inputs(self, view: View) -> object:
        self._stretch = _stretch_to_read(view, self._stretch)
        return (*_shown(view), self._stretch)

    def _load(self, view: View) -> list[Lane]:
        return read_lanes(view, self._stretch, _POINTS)

    def _present(self, lanes: list[Lane]) -> None:
        self._read = lanes
        self._arrange()

    def _present_trend(self, lane: Lane | None) -> None:
        self._trend = lane
        self._arrange()

    @staticmethod
    def _measure_inputs(view: View) -> object:
        return _trend_inputs(view) and (view.subject.key, view.cursor, moment_at(view))

    @staticmethod
    def _measure(session: OpenRuns, view: View) -> dict[float, Readings]:
        wanted = _trend_inputs(view) and view.subject.device != "cpu" and session.jobs.rested()
        return {view.cursor: fragmentation_now(view)} if wanted else {}

    def _measured(self, readings: dict[float, Readings]) -> None:
        self._measures = readings
        self._annotate(self._exact)

    def _arrange(self) -> None:
        lanes = list(self._read)
        if self._trend is not None and self._trend.curves:
            lanes.insert(
                next((n + 1 for n, lane in enumerate(lanes) if lane.key == "device"), 0), self._trend
            )
        for key in self.tracks.keys() - {lane.key for lane in lanes}:
            self.tracks[key].hide()
        for place, lane in enumerate(lanes):
            if lane.key not in self.tracks:
                self.tracks[lane.key] = LaneTrack(self._state, lane, self)
            track = self.tracks[lane.key]
            if self._lanes.indexOf(track) != place:
                self._lanes.removeWidget(track)
                self._lanes.insertWidget(place, track)
            self._lanes.setStretch(place, lane.weight if lane.curves or len(lanes) == 1 else 0)
            track.present(lane)
            track.show()
        drawn = any(lane.curves for lane in lanes) or self._state.view.subject.live
        self.ruler.setVisible(drawn)
        self.overview.setVisible(drawn)
        self.setMaximumHeight(UNLIMITED if drawn else 90 * len(lanes))
        self._annotate(self._exact)

    def _annotate(self, exact: Exact) -> None:
        self._exact = exact
        for key, track in self.tracks.items():
            track.exact = self._measures if key == "fragmentation" else exact.get(key, {})
            track.update()

    def _failed(self, reason: str) -> None:
        self._present([Lane("failure", "Timeline", empty=reason)])
