"""The upper half of the window: the run or one step of it, over a strip of the whole run."""

from __future__ import annotations

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QWidget

from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.state import View, ViewState
from memviewer.gui.timeline.fit import FitControls
from memviewer.gui.timeline.overview import Overview
from memviewer.gui.timeline.step import StepChart
from memviewer.gui.timeline.timeline import Timeline
from memviewer.gui.widgets.chart import Chart
from memviewer.gui.widgets.controls import column


class Charts(QWidget):
    def __init__(self, session: OpenRuns) -> None:
        super().__init__()
        self._state = session.state
        self.timeline, self.step, self.overview = Timeline(session), StepChart(session), Overview(session)
        self.fit = FitControls(session, self.step.overlay)
        self._one_step = column(self.step, self.fit, stretching=self.step)
        self._one_step.hide()
        either = column(self.timeline, self._one_step)
        column(either, self.overview, inside=self, stretching=either)
        for key, by in (("Left", -1), ("Right", 1)):
            arrow = QShortcut(QKeySequence(key), self)
            arrow.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
            arrow.activated.connect(lambda by=by: self.mover.step(by))
        session.state.listen(self._update)

    @property
    def mover(self) -> ViewState | StepChart:
        """What the keys that zoom, pan and step act on."""
        return self._state if self._state.view.step is None else self.step

    def in_sight(self) -> list[Chart]:
        """From the top down, without the strip."""
        return [self.step] if self.step.isVisible() else self.timeline.in_sight()

    def take_focus(self) -> None:
        (self.step if self.step.isVisible() else self.timeline).setFocus()

    def _update(self, view: View) -> None:
        one_step = view.step is not None or view.awaits_steps
        if one_step == self._one_step.isHidden():
            focused = self.isAncestorOf(self.window().focusWidget())
            self.timeline.setVisible(not one_step)
            self._one_step.setVisible(one_step)
            if focused:
                self.take_focus()
