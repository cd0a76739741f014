"""The base of everything that lies along the shared axis: one cursor, one range, one way to move."""

from __future__ import annotations

from collections.abc import Iterable

from PySide6.QtCore import QEvent, QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QHelpEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap, QWheelEvent
from PySide6.QtWidgets import QToolTip, QWidget

from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.state import View, ViewState
from memviewer.gui.model.subject import TimelineMark
from memviewer.gui.model.ticks import ticks

LEFT, RIGHT = 70, 58
"""The margins that keep all tracks in line."""
_DRAG = 4
_SNAP = 5


class AxisWidget(QWidget):
    """A click sets the cursor, a drag selects a range, the wheel zooms, and any other drag pans."""

    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self.state = state
        self._picture: QPixmap | None = None
        self._drawn: object = None
        self._pressed: QPointF | None = None
        self._dragging = False
        self.setMouseTracking(True)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        state.listen(lambda view: self.update())

    def area(self) -> QRectF:
        """Where the data is drawn."""
        return QRectF(LEFT, 0, max(self.width() - LEFT - RIGHT, 1), self.height())

    def bounds(self) -> tuple[float, float]:
        return self.state.view.range

    def to_pixel(self, x: float) -> float:
        (low, high), area = self.bounds(), self.area()
        return area.left() + (x - low) / (high - low) * area.width()

    def from_pixel(self, pixel: float) -> float:
        (low, high), area = self.bounds(), self.area()
        return low + (pixel - area.left()) / area.width() * (high - low)

    def snap(self, pixel: float) -> float:
        """The position that a pointer at `pixel` means."""
        area = self.area()
        pixel = min(max(pixel, area.left()), area.right())
        x = self.from_pixel(pixel)
        return self.state.view.snap(x, abs(self.from_pixel(pixel + _SNAP) - x))

    def draw(self, painter: QPainter, view: View) -> None:
        """Draw the part that does not change when the cursor or the pointer moves."""

    def draw_over(self, painter: QPainter, view: View) -> None:
        """Draw the part that changes with the cursor and the pointer."""
        area = self.area()
        painter.setClipRect(area.adjusted(-1, 0, 1, 0))
        if view.span is not None:
            left, right = (min(max(self.to_pixel(x), 0), self.width()) for x in view.span)
            painter.fillRect(
                QRectF(left, area.top(), right - left, area.height()), paint("accent", view.dark, 45)
            )
            self.draw_line(painter, view.span[0], QPen(paint("accent", view.dark, 130)))
        if view.hover is not None:
            self.draw_line(painter, view.hover, QPen(paint("muted", view.dark), 1, Qt.PenStyle.DotLine))
        self.draw_line(painter, view.cursor, QPen(paint("accent", view.dark)))
        painter.setClipping(False)

    def draw_line(self, painter: QPainter, x: float, pen: QPen) -> None:
        area, pixel = self.area(), self.to_pixel(x)
        if area.left() - 1 <= pixel <= area.right() + 1:
            painter.setPen(pen)
            painter.drawLine(QLineF(round(pixel), area.top(), round(pixel), area.bottom()))

    def draw_failures(self, painter: QPainter, marks: Iterable[TimelineMark]) -> None:
        view = self.state.view
        for mark in marks:
            if mark.kind == "oom":
                self.draw_line(
                    painter, view.subject.place_of(mark, view.axis), QPen(paint("leak", view.dark))
                )

    def draw_scale(self, painter: QPainter, low: float, high: float, unit: str, right: str = "") -> None:
        """Labels and grid lines up the left side, or labels up the right in the colour `right`."""
        area, dark = self.area(), self.state.view.dark
        painter.setFont(font(0.85))
        # A short lane gets as many labels as fit, if fewer would leave it without a scale.
        tries = (ticks(low, high, most, unit) for most in (area.height() / 30, 2.5, 4, 6))
        marks = next((marks for marks in tries if len(marks) > 1), [])
        if len(marks) > 1 and (marks[1][0] - marks[0][0]) / (high - low) * area.height() < 13:
            marks = [marks[0], marks[-1]]
        for value, text in marks:
            y = round(area.bottom() - (value - low) / (high - low) * area.height())
            if not right:
                painter.setPen(paint("grid", dark))
                painter.drawLine(QLineF(area.left(), y, area.right(), y))
            painter.setPen(paint(right or "muted", dark))
            side = Qt.AlignmentFlag.AlignLeft if right else Qt.AlignmentFlag.AlignRight
            top = min(max(y - 7, area.top() - 4), self.height() - 14)
            box = QRectF(area.right() + 5 if right else 0, top, RIGHT - 5 if right else LEFT - 6, 14)
            painter.drawText(box, side | Qt.AlignmentFlag.AlignVCenter | Qt.TextFlag.TextDontClip, text)

    def clicked(self, point: QPointF) -> None:
        self.state.move_cursor(self.snap(point.x()))

    def dragged(self, start: QPointF, now: QPointF) -> None:
        self.state.select(self.snap(start.x()), self.snap(now.x()))

    def zoom(self, factor: float, pixel: float) -> None:
        self.state.zoom(factor, self.from_pixel(pixel))

    def pan(self, fraction: float) -> None:
        self.state.pan(fraction)

    def tip(self, point: QPointF) -> str:
        return ""

    def redraw(self) -> None:
        self._drawn = None
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        view, ratio = self.state.view, self.devicePixelRatioF()
        wanted = (self.bounds(), view.axis, view.dark, self.size(), self.area(), ratio)
        if self._picture is None or self._drawn != wanted:
            if self._picture is None or self._picture.size() != self.size() * ratio:
                self._picture = QPixmap(self.size() * ratio)
            self._picture.setDevicePixelRatio(ratio)
            self._picture.fill(paint("base", view.dark))
            with QPainter(self._picture) as painter:
                self.draw(painter, view)
            self._drawn = wanted
        with QPainter(self) as painter:
            painter.drawPixmap(0, 0, self._picture)
            self.draw_over(painter, view)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            QToolTip.showText(event.globalPos(), self.tip(QPointF(event.pos())), self)
            return True
        return super().event(event)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._pressed, self._dragging = event.position(), False

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        point = event.position()
        if self._pressed is None:
            inside = self.area().left() - _SNAP <= point.x() <= self.area().right() + _SNAP
            self.state.change(hover=self.snap(point.x()) if inside else None)
        elif self._dragging or abs(point.x() - self._pressed.x()) >= _DRAG:
            self._dragging = True
            plain = event.modifiers() == Qt.KeyboardModifier.NoModifier
            if event.buttons() == Qt.MouseButton.LeftButton and plain:
                self.dragged(self._pressed, point)
            else:
                self.pan((self._pressed.x() - point.x()) / self.area().width())
                self._pressed = point

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        if self._pressed is not None and not self._dragging and event.button() == Qt.MouseButton.LeftButton:
            self.clicked(event.position())
        self._pressed = None

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        if self.area().contains(event.position()):
            self.state.show_all()
        else:
            self.mousePressEvent(event)

    def wheelEvent(self, event: QWheelEvent) -> None:
        turn = event.angleDelta()
        if event.position().x() < LEFT:
            event.ignore()
        elif abs(turn.x()) > abs(turn.y()) or event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.pan(-(turn.x() or turn.y()) / 1200)
        else:
            self.zoom(0.8 ** (turn.y() / 120), event.position().x())

    def leaveEvent(self, event: QEvent) -> None:
        self.state.change(hover=None)
