"""The whole run in one strip, with the visible range boxed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QMouseEvent, QPainter, QPen

from memviewer.analysis.peak.steps import TracedStep
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.curves import Curve, Reader
from memviewer.gui.model.lanes import headline
from memviewer.gui.model.stacks import of_steps
from memviewer.gui.model.state import View
from memviewer.gui.model.text import tooltip
from memviewer.gui.widgets.chart import LEFT, Chart
from memviewer.gui.widgets.feed import Feed
from memviewer.gui.widgets.plot import value_range


class Overview(Chart):
    """Dragging the box moves it, dragging elsewhere draws a new one, and a click centres it.

    Under one step it marks the traced steps, and a click goes to the nearest.
    """

    def __init__(self, session: OpenRuns) -> None:
        super().__init__(session.state)
        self._curves: list[Curve] = []
        self._grabbed = (0.0, 1.0)
        self.setFixedHeight(26)
        self.setAccessibleName("Overview of the whole run")
        Feed(
            self,
            session,
            lambda view: (view.subject, view.axis),
            _load,
            self._present,
            lambda _: self._present([]),
        )

    def _present(self, curves: list[Curve]) -> None:
        self._curves = curves
        self.redraw()

    def area(self) -> QRectF:
        return super().area().adjusted(0, 4, 0, -3)

    def bounds(self) -> tuple[float, float]:
        return self.state.view.extent

    def replot(self, view: View) -> None:
        self.plot.frame(self.area(), self.bounds(), value_range(self._curves, self.bounds()), "", view.dark)
        self.plot.draw(self._curves, view.axis == "event", self.ratio)

    def draw(self, painter: QPainter, view: View) -> None:
        painter.setFont(font(0.85))
        painter.setPen(paint("muted", view.dark))
        side = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        painter.drawText(QRectF(0, 0, LEFT - 8, self.height()), side, "whole run")
        self.draw_failures(painter, view)

    def _box(self, ends: Sequence[float]) -> QRectF:
        area = self.area()
        left, right = (min(self.to_pixel(x), area.right()) for x in ends)
        return QRectF(round(left), area.top() - 2, max(round(right - left), 3), area.height() + 2)

    def _box_of(self, step: TracedStep) -> QRectF:
        view = self.state.view
        ends = view.subject.axes.convert([step.number - 1, step.number], "step", view.axis)
        return self._box(np.nan_to_num(ends).tolist())

    def draw_over(self, painter: QPainter, view: View) -> None:
        for step in view.steps.steps if view.steps and view.step else ():
            painter.fillRect(self._box_of(step), paint("accent", view.dark, 70))
        box = self._box(view.range) if view.step is None else self._box_of(view.step)
        painter.fillRect(box, paint("accent", view.dark, 28))
        painter.setPen(paint("accent", view.dark))
        painter.drawRect(box)
        if view.step is None:
            self.draw_line(painter, view.cursor, QPen(paint("accent", view.dark)))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._grabbed = self.state.view.range
        super().mousePressEvent(event)

    def clicked(self, point: QPointF) -> None:
        view, (low, high) = self.state.view, self._grabbed
        if view.steps is not None and view.step is not None:
            nearest = min(view.steps.steps, key=lambda step: abs(self._box_of(step).center().x() - point.x()))
            self.state.go(stretch=nearest.key, instant=None, pick=None)
            return
        x = self.from_pixel(point.x())
        self.state.show(x - (high - low) / 2, x + (high - low) / 2)

    def dragged(self, start: QPointF, now: QPointF) -> None:
        (low, high), one, other = self._grabbed, self.from_pixel(start.x()), self.from_pixel(now.x())
        if self.state.view.step is not None:
            self.clicked(now)
        elif (
            self._grabbed != self.bounds() and self.to_pixel(low) - 3 <= start.x() <= self.to_pixel(high) + 3
        ):
            self.state.show(low + other - one, high + other - one)
        else:
            self.state.show(max(min(one, other), 0), min(max(one, other), self.bounds()[1]))

    def tip(self, point: QPointF) -> str:
        if self.state.view.step is not None:
            return tooltip("The shaded steps were traced. Click to go to the nearest.")
        return tooltip("Drag to choose the range in view, or to move it. Double-click to see it all.")


def _load(view: View) -> list[Curve]:
    reader = Reader(view.subject, view.axis)
    points = of_steps(reader, headline(reader))
    return [Curve("", "cached", points, "layer")] if len(points.x) else []
