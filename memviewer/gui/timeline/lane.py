"""One lane: its title, the value of each curve, and the plot."""

from __future__ import annotations

from collections.abc import Mapping

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter, QResizeEvent
from PySide6.QtWidgets import QWidget

from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.curves import Curve, Lane
from memviewer.gui.model.glossary import explain
from memviewer.gui.model.state import View, ViewState
from memviewer.gui.model.text import exact_bytes, literal, quantity, tooltip
from memviewer.gui.widgets.legend import Legend, LegendEntry
from memviewer.gui.widgets.plot import Plot, value_range
from memviewer.gui.widgets.track import AxisWidget

Readings = Mapping[str, tuple[float, bool]]
_ROOM = {"bytes": "~+000 MiB", "count": "~000,000", "seconds": "~000 ms", "percent": "~000%"}
_LEAST_PLOT = 30


class LaneTrack(AxisWidget):
    def __init__(self, state: ViewState, lane: Lane, frame: QWidget) -> None:
        """It takes its scale from `frame`, so that a scroll bar beside it eats only into its margin."""
        super().__init__(state)
        self._frame = frame
        self.exact: Mapping[float, Readings] = {}
        """Unmerged values at the cursor and at the start of the dragged range."""
        self._hidden: frozenset[str] = frozenset()
        self.lane = lane
        self.setAccessibleName(literal(lane.title))
        self.legend = self._laid_out()

    def present(self, lane: Lane) -> None:
        self.lane = lane
        self.legend = self._laid_out()
        self.redraw()

    def _laid_out(self) -> Legend:
        entries = [
            LegendEntry(c.label, c.colour, c.style, _ROOM.get(c.unit, "~0.00000")) for c in self.lane.curves
        ]
        legend = Legend(self.lane.title, entries, self.width())
        self.setMinimumHeight(legend.height + (_LEAST_PLOT if entries else 2))
        return legend

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.legend = self._laid_out()

    def area(self) -> QRectF:
        return super().area().adjusted(0, self.legend.height + 1, self._frame.width() - self.width(), -4)

    def values(self) -> list[str]:
        """What the legend says: at the pointer, or the change over the dragged range, or at the cursor."""
        view = self.state.view
        start = self._read(view.span[0]) if view.span is not None and view.hover is None else None
        now = self._read(view.cursor if view.hover is None else view.hover)
        texts = []
        for curve in self.lane.curves:
            changes = start is not None and curve.style != "limit"
            if curve.label not in now or (changes and curve.label not in (start or {})):
                texts.append("")
                continue
            value, exact = now[curve.label]
            if start is not None and changes:
                value, exact = value - start[curve.label][0], exact and start[curve.label][1]
            texts.append(("" if exact or not value else "~") + quantity(value, curve.unit, signed=changes))
        return texts

    def _read(self, x: float) -> Readings:
        return self.exact.get(x) or self.lane.read(x)

    def draw(self, painter: QPainter, view: View) -> None:
        lane, area = self.lane, self.area()
        painter.setPen(paint("border", view.dark))
        painter.drawLine(0, self.height() - 1, self.width(), self.height() - 1)
        self.legend.draw(painter, view.dark, self._hidden)
        if not lane.curves:
            painter.setFont(font(0.92))
            painter.setPen(paint("muted", view.dark))
            if self.height() > 3 * self.legend.height:
                painter.drawText(area, Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap, lane.empty)
            else:
                box = QRectF(self.legend.end, 3, self.width() - self.legend.end, self.legend.height - 5)
                text = painter.fontMetrics().elidedText(
                    lane.empty, Qt.TextElideMode.ElideRight, int(box.width())
                )
                painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, text)
            return
        shown = [curve for curve in lane.curves if curve.label not in self._hidden]
        for number, unit in enumerate(dict.fromkeys(curve.unit for curve in shown)):
            self._draw_curves(
                painter, view, [curve for curve in shown if curve.unit == unit], right=number > 0
            )
        self.draw_failures(painter, view.subject.marks)

    def _draw_curves(self, painter: QPainter, view: View, curves: list[Curve], right: bool) -> None:
        ys = value_range(curves, view.range, self.lane.held)
        self.draw_scale(painter, *ys, curves[0].unit, curves[0].colour if right else "")
        plot = Plot(painter, self.area(), view.range, ys, view.dark, self.lane.held)
        plot.stack([curve for curve in curves if curve.style == "layer"])
        for curve in curves:
            if curve.style != "layer" and not (curve.style == "limit" and curve.points.high[-1] > ys[1]):
                plot.line(curve)

    def draw_over(self, painter: QPainter, view: View) -> None:
        if self.lane.curves:
            super().draw_over(painter, view)
            self.legend.draw_values(painter, view.dark, self.values())

    def clicked(self, point: QPointF) -> None:
        entry = self.legend.entry_at(point)
        if entry is None:
            super().clicked(point)
            return
        # Layers rest on each other: one goes with those above it, and comes back with those below.
        layers = [e.label for e in self.legend.entries if e.style == entry.style == "layer"] or [entry.label]
        place = layers.index(entry.label)
        if entry.label in self._hidden:
            self._hidden -= set(layers[: place + 1])
        else:
            self._hidden |= set(layers[place:])
        self.redraw()

    def tip(self, point: QPointF) -> str:
        entry = self.legend.entry_at(point)
        if entry is None:
            return tooltip(self.lane.empty if not self.lane.curves else "")
        curve = next(curve for curve in self.lane.curves if curve.label == entry.label)
        value, exact = self._read(self.state.view.cursor).get(curve.label, (None, True))
        size = exact_bytes(value) if value is not None and curve.unit == "bytes" else ""
        rough = "" if exact else "~ marks a value between measurements, or the highest of several."
        return tooltip(
            f"{curve.label} {size}", explain(curve.term or curve.label), rough, "Click to hide or show."
        )
