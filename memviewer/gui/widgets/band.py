"""A row of named stretches along an axis: phases, or the modules of a step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QPainter

from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.phases import Phase
from memviewer.gui.model.text import literal


class Band:
    def __init__(self, spans: Sequence[Phase], box: QRectF, bounds: tuple[float, float]) -> None:
        """Where spans share a pixel, the later in the list has it."""
        (low, high), width = bounds, max(int(box.width()), 1)
        self.box, columns = box, np.full(width, -1)
        for number, span in enumerate(spans):
            seen = (span.stops >= low) & (span.starts <= high)
            first, last = (
                np.clip((x[seen] - low) / (high - low) * width, 0, width - 1).astype(int)
                for x in (span.starts, span.stops)
            )
            depth = np.bincount(first, minlength=width + 1) - np.bincount(last + 1, minlength=width + 1)
            columns[np.cumsum(depth)[:width] > 0] = number
        edges = np.flatnonzero(np.diff(columns, prepend=-2, append=-2)).tolist()
        self.pieces = [
            (
                QRectF(box.left() + start, box.top(), stop - start - (stop - start > 3), box.height()),
                spans[columns[start]],
            )
            for start, stop in pairwise(edges)
            if columns[start] >= 0
        ]

    def name_at(self, point: QPointF) -> str:
        return next((span.name for box, span in self.pieces if box.contains(point)), "")

    def draw(self, painter: QPainter, dark: bool) -> None:
        painter.setFont(font(0.85))
        painter.setPen(paint("text", dark))
        for box, span in self.pieces:
            painter.fillRect(box, paint(span.colour, dark, 90))
            if box.width() > 24:
                name = painter.fontMetrics().elidedText(
                    literal(span.name), Qt.TextElideMode.ElideMiddle, int(box.width()) - 2
                )
                painter.drawText(
                    box, Qt.AlignmentFlag.AlignCenter, name if len(name) > 3 or "…" not in name else ""
                )
