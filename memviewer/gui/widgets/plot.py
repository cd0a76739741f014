"""Stacked areas and curves in a pyqtgraph view box, with its scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QImage, QPen
from PySide6.QtWidgets import QGraphicsScene

from memviewer.common.palette import argb
from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.block_map import blend
from memviewer.gui.model.curves import Curve, Points
from memviewer.gui.model.ticks import ticks
from memviewer.gui.widgets.legend import PEN_STYLES

Range = tuple[float, float]
_MOST_DOTS = 300
_HATCH = 7


def argb_image(pixels: Any) -> QImage:
    pixels = np.ascontiguousarray(pixels, np.uint32)
    height, width = pixels.shape
    return QImage(pixels.data, width, height, 4 * width, QImage.Format.Format_ARGB32_Premultiplied).copy()


class Plot:
    """Its items are used again and again, so that only the UI thread deletes them, with their scene."""

    def __init__(self, scene: QGraphicsScene) -> None:
        self._box = pg.ViewBox(enableMouse=False, enableMenu=False, defaultPadding=0)
        self._box.disableAutoRange()
        self._axis = pg.AxisItem("left", linkView=self._box, maxTickLength=0)
        self._axis.setStyle(tickFont=font(0.85), hideOverlappingLabels=False, tickTextOffset=6)
        self._axis.setGrid(255)
        self._axis.setPen(QPen(Qt.PenStyle.NoPen))
        self._axis.setZValue(-200)
        self._image = pg.ImageItem(axisOrder="row-major")
        self._box.addItem(self._image)
        scene.addItem(self._box)
        scene.addItem(self._axis)
        self._items: dict[type, list[Any]] = {}
        self._in_use: set[Any] = set()
        self._pens_dark: bool | None = None
        self._area, self._xs, self._ys, self._dark = QRectF(), (0.0, 1.0), (0.0, 1.0), False

    def frame(self, area: QRectF, xs: Range, ys: Range, unit: str, dark: bool) -> None:
        """Start an empty picture. With no `unit` it has no scale."""
        self._area, self._xs, self._ys, self._dark = area, xs, ys, dark
        for item in (self._image, *self._in_use):
            item.hide()
        self._in_use.clear()
        self._box.setGeometry(area)
        self._box.setRange(xRange=xs, yRange=ys, padding=0)
        self._axis.setVisible(bool(unit))
        if unit:
            # A short lane gets two labels, if fewer would leave it without a scale.
            tries = (ticks(*ys, most, unit) for most in (area.height() / 36, 2.5, 4, 6))
            marks = next((marks for marks in tries if len(marks) > 1), [])
            if len(marks) > 1 and (marks[1][0] - marks[0][0]) / (ys[1] - ys[0]) * area.height() < 13:
                marks = [marks[0], marks[-1]]
            self._axis.setWidth(area.left())
            self._axis.setGeometry(QRectF(0, area.top(), area.left(), area.height()))
            if dark != self._pens_dark:  # each new pen makes pyqtgraph lay out a label
                self._pens_dark = dark
                self._axis.setTickPen(paint("grid", dark))
                self._axis.setTextPen(paint("muted", dark))
            self._axis.setTicks([marks])

    def draw(self, curves: Sequence[Curve], held: bool, ratio: float | None) -> None:
        """`ratio` is that of device pixels, or None for a picture in vectors."""
        areas = [curve for curve in curves if curve.style in ("layer", "share")]
        if areas and ratio is None:
            self._polygons(areas, held)
        elif areas and ratio:
            self._raster(areas, held, ratio)
        for curve in curves:
            above = curve.style == "limit" and curve.points.high[-1] > self._ys[1]
            if curve.style != "layer" and not above:
                self._line(curve, held)

    def _item(self, kind: type) -> Any:
        spare = self._items.setdefault(kind, [])
        item = next((item for item in spare if item not in self._in_use), None)
        if item is None:
            spare.append(item := kind())
            self._box.addItem(item, ignoreBounds=True)
        self._in_use.add(item)
        item.setZValue(len(self._in_use))
        item.show()
        return item

    def _raster(self, areas: Sequence[Curve], held: bool, ratio: float) -> None:
        """Polygons are several times slower, and lose narrow spikes."""
        width, height = (max(round(side * ratio), 1) for side in (self._area.width(), self._area.height()))
        (left, right), (low, high) = self._xs, self._ys
        rows, indexes = np.arange(1, height + 1, dtype=np.int16)[:, None], np.zeros((height, width), np.uint8)

        def top_of(curve: Curve) -> Any:
            points = curve.points
            if len(points.x) == 1 and not held:  # a bar, since one column would hide under the cursor
                points = Points.of(points.x + np.array([-1, 1]) * (right - left) / 100, points.high[[0, 0]])
            heights = (points.heights(left, right, width, held) - low) * (height / (high - low))
            return np.clip(np.rint(heights), 0, height).astype(np.int16)

        layers, tops = [curve for curve in areas if curve.style == "layer"], np.zeros(width, np.int16)
        for layer in layers:
            tops = np.maximum(tops, top_of(layer))
            indexes += rows > tops
        colours = np.zeros(256, np.uint32)
        colours[: len(layers)] = [argb(layer.colour, self._dark) for layer in layers]
        for share in (curve for curve in areas if curve.style == "share"):
            under = np.where(colours[:128] == 0, argb("base", self._dark), colours[:128])
            colours[128:] = blend(under, argb(share.colour, self._dark), 0.5)
            stripes = (rows - np.arange(width, dtype=np.int16)) % round(_HATCH * ratio) < 2 * ratio
            indexes[stripes & (rows <= top_of(share))] |= 128
        table = np.ascontiguousarray(colours.view(np.uint8).reshape(256, 4)[:, [2, 1, 0, 3]])
        self._image.setImage(indexes, autoLevels=False, lut=table)
        self._image.setRect(QRectF(left, low, right - left, high - low))
        self._image.show()

    def _polygons(self, areas: Sequence[Curve], held: bool) -> None:
        width = int(self._area.width())
        layers = [curve for curve in areas if curve.style == "layer"]
        for curve in (*reversed(layers), *(curve for curve in areas if curve.style == "share")):
            self._item(pg.PlotCurveItem).setData(
                np.linspace(*self._xs, width),
                curve.points.heights(*self._xs, width, held),
                pen=None,
                fillLevel=self._ys[0],
                brush=paint(curve.colour, self._dark, 80 if curve.style == "share" else 255),
                antialias=True,
            )

    def _line(self, curve: Curve, held: bool) -> None:
        ink, columns = paint(curve.colour, self._dark), int(self._area.width())
        points = curve.points.cut(*self._xs, held).merged(*self._xs, columns)
        if curve.style == "limit":
            points = Points.of(self._xs, curve.points.high[[-1, -1]])
        elif curve.style == "estimate":  # as the layers under it are drawn
            points = Points(points.x, points.high, points.high)
        if len(points.x) and curve.style != "dots":
            x, y, dense = points.x, points.high, len(points.x) > columns / 3
            if not np.array_equal(points.low, points.high):
                x, y = np.repeat(x, 2), np.column_stack([points.low, points.high]).ravel()
            elif held:
                x, y = np.repeat(x, 2)[1:], np.repeat(y, 2)[:-1]
            # Wider pens cost ten to a hundred times as much on a long line.
            width = 1.5 if len(points.x) < 60 and curve.style != "limit" else 1
            width = 2 if curve.style == "estimate" else width
            pen = pg.mkPen(ink, width=width, style=None if dense else PEN_STYLES.get(curve.style))
            smooth = curve.style != "limit" and not (dense or held)
            self._item(pg.PlotCurveItem).setData(x, y, pen=pen, fillLevel=None, antialias=smooth)
        measured = curve.style == "total" and curve.known is not None
        if curve.style in ("dots", "samples") or measured or len(points.x) == 1:
            dots = curve.points.take((curve.points.x >= self._xs[0]) & (curve.points.x <= self._xs[1]))
            dots, hollow = dots.merged(*self._xs, _MOST_DOTS), curve.style == "dots"
            brush = paint("base", self._dark) if hollow else ink
            self._item(pg.ScatterPlotItem).setData(
                dots.x, dots.high, pen=ink, brush=brush, size=5 if hollow else 4, antialias=True
            )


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
        return low, high + (high - low) * 0.09 if high > low else low + 1
    return low - (high - low) * 0.1, high + (high - low) * 0.1
