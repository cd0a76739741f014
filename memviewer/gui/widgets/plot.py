"""Draws curves and stacked areas into a rectangle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pyqtgraph.functions import arrayToQPath
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QImage, QPainter, QPen

from memviewer.gui.core.theme import paint
from memviewer.gui.model.curves import Curve, Points
from memviewer.gui.widgets.legend import PEN_STYLES

_MOST_DOTS = 300


def indexed_image(indexes: Any, colours: Sequence[int]) -> QImage:
    """`indexes` is a 2-D array of bytes, and `colours` are ARGB."""
    pixels = np.asarray(colours, np.uint32)[indexes]
    return argb_image(pixels)


def argb_image(pixels: Any) -> QImage:
    pixels = np.ascontiguousarray(pixels, np.uint32)
    height, width = pixels.shape
    return QImage(pixels.data, width, height, 4 * width, QImage.Format.Format_ARGB32_Premultiplied).copy()


class Plot(NamedTuple):
    painter: QPainter
    area: QRectF
    xs: tuple[float, float]
    ys: tuple[float, float]
    dark: bool
    held: bool = False

    def pixels(self, x: Any, y: Any) -> tuple[Any, Any]:
        area, (left, right), (low, high) = self.area, self.xs, self.ys
        return (
            area.left() + (x - left) * (area.width() / (right - left)),
            area.bottom() - (y - low) * (area.height() / (high - low)),
        )

    def stack(self, layers: Sequence[Curve]) -> None:
        """Draw stacked areas as an image. Polygons are several times slower, and lose narrow spikes."""
        if not layers:
            return
        ratio = self.painter.device().devicePixelRatioF()
        width, height = round(self.area.width() * ratio), max(round(self.area.height() * ratio), 1)
        scale = height / (self.ys[1] - self.ys[0])
        rows = np.arange(height, 0, -1, dtype=np.int16)[:, None]
        indexes, tops = np.zeros((height, width), np.uint8), np.zeros(width, np.int16)
        for layer in layers:
            heights = (layer.points.heights(*self.xs, width, self.held) - self.ys[0]) * scale
            tops = np.maximum(tops, np.clip(np.rint(heights), 0, height).astype(np.int16))
            indexes += rows > tops
        colours = [paint(layer.colour, self.dark).rgba() for layer in layers]
        self.painter.drawImage(self.area, indexed_image(indexes, [*colours, 0]))

    def line(self, curve: Curve) -> None:
        painter, ink = self.painter, paint(curve.colour, self.dark)
        points = curve.points.cut(*self.xs, self.held).merged(*self.xs, int(self.area.width()))
        if curve.style == "limit":
            points = Points.of(self.xs, curve.points.high[[-1, -1]])
        if not len(points.x):
            return
        dense = len(points.x) > self.area.width() / 3
        # Wider pens cost ten to a hundred times as much on a long line.
        width = 1.5 if len(points.x) < 60 and curve.style != "limit" else 1
        painter.setPen(
            QPen(
                ink,
                width,
                Qt.PenStyle.SolidLine if dense else PEN_STYLES.get(curve.style, Qt.PenStyle.SolidLine),
            )
        )
        painter.setRenderHint(
            QPainter.RenderHint.Antialiasing, curve.style != "limit" and not (dense or self.held)
        )
        if curve.style != "dots":
            x, y = points.x, points.high
            if not np.array_equal(points.low, points.high):
                x, y = np.repeat(x, 2), np.column_stack([points.low, points.high]).ravel()
            elif self.held:
                x, y = np.repeat(x, 2)[1:], np.repeat(y, 2)[:-1]
            painter.drawPath(arrayToQPath(*self.pixels(x, y), finiteCheck=False))
        if curve.style in ("dots", "samples") or len(points.x) == 1:
            self._dots(curve)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)

    def _dots(self, curve: Curve) -> None:
        painter, ink, points = self.painter, paint(curve.colour, self.dark), curve.points
        points = points.take((points.x >= self.xs[0]) & (points.x <= self.xs[1])).merged(*self.xs, _MOST_DOTS)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(ink)
        painter.setBrush(paint("base", self.dark) if curve.style == "dots" else ink)
        radius = 2.5 if curve.style == "dots" else 1.6
        for x, y in zip(*self.pixels(points.x, points.high), strict=True):
            painter.drawEllipse(QPointF(x, y), radius, radius)
        painter.setBrush(Qt.BrushStyle.NoBrush)


def value_range(curves: Sequence[Curve], xs: tuple[float, float], held: bool = False) -> tuple[float, float]:
    """The y range for the curves in view. It starts above zero for lines that stay far from it."""
    parts = [curve.points.cut(*xs, held) for curve in curves if curve.style != "limit"]
    parts = [part for part in parts if len(part.x)]
    if not parts:
        return 0.0, 1.0
    low, high = min(float(part.low.min()) for part in parts), max(float(part.high.max()) for part in parts)
    for curve in curves:
        # A limit far above the data would flatten it.
        if curve.style == "limit" and high > 0.4 * curve.points.high[-1]:
            high = max(high, float(curve.points.high[-1]))
    if any(curve.style == "layer" for curve in curves) or 0 <= low < high / 2 or low == high:
        low = min(low, 0.0)
        return low, high + (high - low) * 0.06 if high > low else low + 1
    return low - (high - low) * 0.1, high + (high - low) * 0.1
