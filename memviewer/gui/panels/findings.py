"""The list of findings. Choosing one shows its evidence."""

from __future__ import annotations

from PySide6.QtCore import QRectF, QSize, Qt
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import (
    QListWidget,
    QListWidgetItem,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QWidget,
)

from memviewer.analysis import overview
from memviewer.analysis.common.finding import Finding, Severity
from memviewer.analysis.common.process_groups import process_label
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.state import View
from memviewer.gui.model.text import literal, tooltip
from memviewer.gui.widgets.controls import column, label
from memviewer.gui.widgets.feed import Feed
from memviewer.gui.widgets.table_model import Index

_LINES = Qt.ItemDataRole.UserRole
_MOST_IN_SIGHT = 4


def _second_line(view: View, finding: Finding) -> str:
    processes = {process.index: process for process in view.subject.processes}
    where = ""
    if len(processes) > 1 and finding.process in processes:
        where = process_label(processes[finding.process]) + f" and {len(finding.similar)} more" * bool(
            finding.similar
        )
    return ": ".join(filter(None, [where, finding.holder or finding.summary]))


def _verdict(view: View) -> str:
    """What to say above the list."""
    if view.findings is None:
        return "Analysing…"
    if dead := overview.died_of_memory(view.subject.run):
        return f"The program {overview.memory_ending(dead)}."
    if any(finding.severity == Severity.LEAK for finding in view.findings):
        return ""
    if reason := overview.why_unjudged(view.subject.run):
        return (
            "" if view.findings and view.subject.run.kind == "snapshot" else f"No verdict on leaks: {reason}."
        )
    return "No leak found so far." if view.subject.live else "No leak found."


class _Card(QStyledItemDelegate):
    def __init__(self, session: OpenRuns, parent: QWidget) -> None:
        super().__init__(parent)
        self._state = session.state

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(100, 2 * option.fontMetrics.height() + 14)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        dark, box, (severity, second) = self._state.view.dark, QRectF(option.rect), index.data(_LINES)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(box, paint("selected", dark))
        painter.fillRect(QRectF(box.left(), box.top() + 1, 3, box.height() - 2), paint(severity, dark))
        line = QRectF(box.left() + 10, box.top() + 6, box.width() - 18, option.fontMetrics.height())
        painter.setFont(font(0.85, bold=True))
        badge = painter.fontMetrics().horizontalAdvance(severity.upper()) + 8
        parts = (
            (severity.upper(), severity, font(0.85, bold=True), line),
            (index.data(), "text", font(bold=severity == Severity.LEAK), line.adjusted(badge, 0, 0, 0)),
            (second, "muted", font(0.92), line.translated(0, line.height() + 2)),
        )
        for text, ink, face, where in parts:
            painter.setFont(face)
            painter.setPen(paint(ink, dark))
            shortened = painter.fontMetrics().elidedText(
                text, Qt.TextElideMode.ElideRight, int(where.width())
            )
            painter.drawText(where, Qt.AlignmentFlag.AlignVCenter, shortened)


class Findings(QWidget):
    def __init__(self, session: OpenRuns) -> None:
        super().__init__()
        self._session = session
        self._shown: tuple[Finding, ...] = ()
        self.verdict = label("Analysing…", "verdict")
        self.verdict.setWordWrap(True)
        self.list = QListWidget()
        self.list.setAccessibleName("Findings")
        self.list.setItemDelegate(_Card(session, self.list))
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setFixedHeight(0)
        self.list.currentRowChanged.connect(self._reveal)
        self.list.itemClicked.connect(lambda item: self._reveal(self.list.row(item)))
        column(self.verdict, self.list, inside=self)
        Feed(
            self,
            session,
            lambda view: (view.subject.run, view.findings, view.subject.live, len(view.subject.samples)),
            _verdict,
            self._say,
            self._say,
        )
        session.state.listen(self._update)

    def _say(self, verdict: str) -> None:
        error = self._session.analysis_error
        self.verdict.setText(literal(f"The analysis failed. {error}" if error else verdict))
        self.verdict.setVisible(bool(self.verdict.text()))

    def _reveal(self, row: int) -> None:
        if row >= 0:
            self._session.reveal(self._shown[row])

    def _update(self, view: View) -> None:
        self.list.blockSignals(True)
        if (view.findings or ()) != self._shown:
            self._shown = view.findings or ()
            self.list.clear()
            for finding in self._shown:
                item = QListWidgetItem(literal(finding.title or finding.kind), self.list)
                item.setData(_LINES, (finding.severity, literal(_second_line(view, finding))))
                item.setToolTip(tooltip(finding.summary))
            rows = len(self._shown) if len(self._shown) <= _MOST_IN_SIGHT else _MOST_IN_SIGHT - 0.5
            self.list.setFixedHeight(int(rows * self.list.sizeHintForRow(0)))
        if isinstance(view.pick, Finding) and view.pick in self._shown:
            self.list.setCurrentRow(self._shown.index(view.pick))
        self.list.blockSignals(False)
