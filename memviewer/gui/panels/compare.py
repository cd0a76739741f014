"""What changed between two runs: their findings, and their memory by category and line."""

from __future__ import annotations

from collections.abc import Iterable

from PySide6.QtCore import Qt

from memviewer.analysis.common.finding import Severity
from memviewer.analysis.compare import Comparison, FindingChange, compare
from memviewer.analysis.differences import Change
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.evidence import evidence_for
from memviewer.gui.model.rows import Row, TableColumn
from memviewer.gui.model.state import View
from memviewer.gui.widgets.controls import search_box, splitter
from memviewer.gui.widgets.panel import Panel
from memviewer.gui.widgets.table import TableView
from memviewer.store.core.run import Run

_FINDINGS = (TableColumn("Status", width=9), TableColumn("Finding"))
_CHANGES = (
    TableColumn("Memory"),
    TableColumn("Before", "bytes", width=8),
    TableColumn("After", "bytes", width=8),
    TableColumn("Change", "change", "leak", 10),
)


def _section(title: str, changes: Iterable[Change]) -> list[Row]:
    rows = [
        Row((title, *c[:2]), (f"{c.name}   {c.device}", c.before, c.after, c.delta), aside=len(c.device))
        for c in changes
    ]
    return [Row(title, (title, "", "", ""), children=rows, ink="muted")] if rows else []


def _finding_row(number: int, change: FindingChange) -> Row:
    finding = change.finding
    ink = (
        "text"
        if finding.severity == Severity.NOTE
        else "good"
        if change.status == "gone"
        else finding.severity
    )
    holder = finding.holder or ""
    text = f"{finding.severity}: {finding.title or finding.kind}   {holder}"
    return Row(number, (change.status, text), change, tip=finding.summary, ink=ink, aside=len(holder))


class Compare(Panel[Comparison]):
    """The session's first run is after, and its second is before."""

    def __init__(self, session: OpenRuns) -> None:
        self._after: Run = session.runs[0]
        self._before: Run = session.runs[1]
        self.findings = TableView(session.state, _FINDINGS, self._reveal)
        self.changes = TableView(session.state, _CHANGES)
        parts = ((self.findings, 45), (self.changes, 55))
        super().__init__(session, splitter(Qt.Orientation.Horizontal, "compare", *parts))
        self.caption.setObjectName("strong")
        self.search = search_box("Filter")
        self.search.textChanged.connect(self.findings.filter)
        self.search.textChanged.connect(self.changes.filter)
        self.bar.add(self.search)

    def _reveal(self, row: Row) -> None:
        change: FindingChange = row.target
        finding, run = change.finding, self._after if change.after else self._before
        self.session.choose(
            run,
            finding.process,
            finding.device,
            lambda view: {**evidence_for(finding, view), "panel": "compare"},
        )

    def inputs(self, view: View) -> object:
        return self._before.live, self._after.live

    def load(self, view: View) -> Comparison:
        return compare(self._before, self._after)

    def present(self, data: Comparison) -> None:
        self.caption.say(f"{self._before.name} \u2192 {self._after.name}: {data.summary}")
        if not self.state.touched:
            leaks = (change.finding for change in data.findings if change.finding.severity == Severity.LEAK)
            first = next(leaks, None)
            self.state.change(holder=first.holder if first else None)
        self.findings.fill(
            [_finding_row(*each) for each in enumerate(data.findings)], "Neither run has a finding."
        )
        steps = " and ".join(
            f"{step:,}" for step in dict.fromkeys(data.steps) if step is not None and step >= 0
        )
        at = f", at step {steps}" if steps else ""
        rows = _section(f"By category{at}", data.categories) + _section(f"By line{at}", data.lines)
        rows += _section("Peaks", data.peaks)
        self.changes.fill(rows, "The runs have no measure in common.", [row.key for row in rows])
