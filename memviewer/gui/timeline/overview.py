"""The whole run in one strip, with the visible range boxed."""

from __future__ import annotations

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QMouseEvent, QPainter, QPen

from memviewer.gui.core.session import OpenRuns
from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.curves import Curve, Reader
from memviewer.gui.model.lanes import headline
from memviewer.gui.model.state import View
from memviewer.gui.model.text import tooltip
from memviewer.gui.widgets.feed import Feed
from memviewer.gui.widgets.plot import Plot, value_range
from memviewer.gui.widgets.track import LEFT, AxisWidget


class Overview(AxisWidget):
    """Dragging the box moves it, dragging elsewhere draws a new one, and a click centres it."""

    def __init__(self, session: OpenRuns) -> None:
        super().__init__(session.state)
        self._curves: list[Curve] = []
        self._grabbed = (0.0, 1.0)
        self.setFixedHeight(30)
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

    def draw(self, painter: QPainter, view: View) -> None:
        painter.fillRect(self.rect(), paint("raised", view.dark))
        painter.setFont(font(0.85))
        painter.setPen(paint("muted", view.dark))
        painter.drawText(QRectF(0, 0, LEFT - 4, self.height()), Qt.AlignmentFlag.AlignCenter, "whole run")
        bounds, held = self.bounds(), view.axis == "event"
        Plot(painter, self.area(), bounds, value_range(self._curves, bounds), view.dark, held).stack(
            self._curves
        )
        self.draw_failures(painter, view.subject.marks)

    def draw_over(self, painter: QPainter, view: View) -> None:
        area, (left, right) = self.area(), map(self.to_pixel, view.range)
        box = QRectF(round(left), area.top() - 2, max(round(right - left), 3), area.height() + 2)
        painter.fillRect(box, paint("accent", view.dark, 28))
        painter.setPen(paint("accent", view.dark))
        painter.drawRect(box)
        self.draw_line(painter, view.cursor, QPen(paint("accent", view.dark)))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._grabbed = self.state.view.range
        super().mousePressEvent(event)

    def clicked(self, point: QPointF) -> None:
        low, high = self._grabbed
        x = self.from_pixel(point.x())
        self.state.show(x - (high - low) / 2, x + (high - low) / 2)

    def dragged(self, start: QPointF, now: QPointF) -> None:
        (low, high), one, other = self._grabbed, self.from_pixel(start.x()), self.from_pixel(now.x())
        if self._grabbed != self.bounds() and self.to_pixel(low) - 3 <= start.x() <= self.to_pixel(high) + 3:
            self.state.show(low + other - one, high + other - one)
        else:
            self.state.show(max(min(one, other), 0), min(max(one, other), self.bounds()[1]))

    def tip(self, point: QPointF) -> str:
        return tooltip("Drag to choose the range in view, or to move it. Double-click to see it all.")


def _load(view: View) -> list[Curve]:
    points = headline(Reader(view.subject, view.axis))
    return [Curve("", "free", points, "layer")] if len(points.x) else []
