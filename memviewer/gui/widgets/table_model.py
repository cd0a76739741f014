"""Rows as Qt's item views want them, and how their cells are drawn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from PySide6.QtCore import (
    QAbstractItemModel,
    QModelIndex,
    QObject,
    QPersistentModelIndex,
    QPointF,
    QRectF,
    QSize,
    Qt,
)
from PySide6.QtGui import QPainter, QPen
from PySide6.QtWidgets import QStyle, QStyledItemDelegate, QStyleOptionViewItem

from memviewer.gui.core.theme import paint
from memviewer.gui.model.glossary import explain
from memviewer.gui.model.rows import Row, TableColumn, cell_text, flatten
from memviewer.gui.model.state import ViewState
from memviewer.gui.model.text import exact_bytes, shortened, tooltip

Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()
_Role = Qt.ItemDataRole


def _alignment(column: TableColumn) -> Qt.AlignmentFlag:
    side = Qt.AlignmentFlag.AlignLeft if column.kind in ("text", "trend") else Qt.AlignmentFlag.AlignRight
    return side | Qt.AlignmentFlag.AlignVCenter


class RowModel(QAbstractItemModel):
    def __init__(self, columns: Sequence[TableColumn], parent: QObject) -> None:
        super().__init__(parent)
        self.columns = columns
        self.rows: list[Row] = []
        self.order = (-1, True)
        """The column that they are sorted by, and whether that is descending."""
        self.largest: dict[int, float] = {}
        """For each column with bars or trends, the value that fills a cell."""

    def replace(self, rows: list[Row]) -> None:
        self.beginResetModel()
        # Qt holds bare pointers to the rows until the reset has ended.
        old, self.rows = self.rows, rows
        for number, column in enumerate(self.columns):
            if column.bar:
                values = [v for row in flatten(rows) if (v := row.values[number]) and not isinstance(v, str)]
                self.largest[number] = max(
                    (max(v) if column.kind == "trend" else abs(v) for v in values), default=1
                )
        self.endResetModel()
        del old

    def row_at(self, index: Index) -> Row:
        row: Row = index.internalPointer()
        return row

    def index_of(self, row: Row) -> QModelIndex:
        return self.createIndex(row.place, 0, row)

    def index(self, row: int, column: int, parent: Index = _ROOT) -> QModelIndex:
        rows = self.row_at(parent).children if parent.isValid() else self.rows
        return self.createIndex(row, column, rows[row]) if 0 <= row < len(rows) else QModelIndex()

    def parent(self, index: Index = _ROOT) -> QModelIndex:  # type: ignore[override]
        above = self.row_at(index).parent if index.isValid() else None
        return QModelIndex() if above is None else self.index_of(above)

    def rowCount(self, parent: Index = _ROOT) -> int:
        return len(self.row_at(parent).children if parent.isValid() else self.rows)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return len(self.columns)

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        if role not in (_Role.DisplayRole, _Role.ToolTipRole):
            return None
        row, column = self.row_at(index), self.columns[index.column()]
        text, value = cell_text(row, index.column(), column), row.values[index.column()]
        if role == _Role.DisplayRole:
            return text
        if column.kind in ("bytes", "change") and not isinstance(value, str):
            return tooltip("unknown" if value is None else exact_bytes(value), "An estimate." * row.estimated)
        return tooltip(row.tip if row.tip and not index.column() else text)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        column = self.columns[section]
        if role == _Role.TextAlignmentRole:
            return _alignment(column)
        if role == _Role.ToolTipRole:
            return tooltip(explain(column.title))
        arrow = {(section, True): " \u25be", (section, False): " \u25b4"}.get(self.order, "")
        return column.title + arrow if role == _Role.DisplayRole else None


class CellDelegate(QStyledItemDelegate):
    def __init__(self, model: RowModel, state: ViewState) -> None:
        super().__init__(model)
        self._model, self._state = model, state

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(40, option.fontMetrics.height() + 7)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        dark, number = self._state.view.dark, index.column()
        row, column = self._model.row_at(index), self._model.columns[number]
        value, box = row.values[number], QRectF(option.rect).adjusted(6, 3, -6, -3)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, paint("selected", dark))
        if column.kind == "trend" and value:
            top, gap = self._model.largest[number] or 1, box.width() / max(len(value) - 1, 1)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(paint(column.bar if row.ink == "text" else row.ink, dark), 1.5))
            points = [
                QPointF(box.left() + n * gap, box.bottom() - box.height() * v / top)
                for n, v in enumerate(value)
            ]
            painter.drawPolyline(points)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
        elif column.bar and value and not isinstance(value, str):
            bar = box.adjusted(box.width() * (1 - abs(value) / self._model.largest[number]) - 1, 0, 2, 0)
            if bar.width() > 4:
                painter.fillRect(bar, paint(row.swatch or column.bar if value > 0 else "good", dark, 70))
        if row.swatch and not number:
            painter.fillRect(QRectF(box.left(), box.center().y() - 4, 9, 9), paint(row.swatch, dark))
            box.setLeft(box.left() + 15)
        text = cell_text(row, number, column)
        split = len(text) - (0 if number else row.aside)
        ink = "muted" if value is None or value == 0 else row.ink
        for part, colour in ((text[:split], ink), (text[split:], "muted")):
            if part.strip() and box.width() > 30:
                fitted = shortened(part, box.width() + 4, option.fontMetrics.horizontalAdvance)
                painter.setPen(paint(colour, dark))
                painter.drawText(box, _alignment(column) | Qt.TextFlag.TextDontClip, fitted)
                box.setLeft(box.left() + option.fontMetrics.horizontalAdvance(part))
