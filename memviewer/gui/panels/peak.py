"""What is alive at the cursor, as a table beside a flame graph."""

from __future__ import annotations

from PySide6.QtCore import Qt

from memviewer.common.errors import MemviewerError
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.breakdown import Breakdown, breakdown
from memviewer.gui.model.layouts import moments
from memviewer.gui.model.picks import HolderPick
from memviewer.gui.model.rows import Row, TableColumn
from memviewer.gui.model.state import View
from memviewer.gui.panels.flame_chart import FlameChart
from memviewer.gui.widgets.controls import Choice, Splitter, search_box
from memviewer.gui.widgets.panel import Panel
from memviewer.gui.widgets.table import TableView

_COLUMNS = (
    TableColumn("Memory"),
    TableColumn("Blocks", "count", width=6),
    TableColumn("Size", "bytes", "used", 10),
)
_MOST_UNFOLDED = 5
"""More would push the other rows out of sight."""
_GROUPINGS = ("module", "line", "category")


class PeakPanel(Panel[Breakdown]):
    def __init__(self, session: OpenRuns) -> None:
        state = session.state
        self.table, self.chart = TableView(state, _COLUMNS, self._pick, sort=2), FlameChart(state)
        self._by: str | None = None
        super().__init__(
            session, Splitter(Qt.Orientation.Horizontal, "peak", (self.table, 50), (self.chart, 50))
        )
        self.stretch = Choice(
            "The traced step to take apart", lambda key: state.go(stretch=key, instant=None, pick=None)
        )
        self.grouping = Choice("What to group the memory by", self._group)
        self.search = search_box("Filter")
        self.search.textChanged.connect(self.table.filter)
        self.search.textChanged.connect(self.chart.search)
        self.bar.lead(self.stretch, self.grouping)
        self.bar.add(self.search)
        state.listen(self._offer)
        self._offer(state.view)

    def _offer(self, view: View) -> None:
        steps, step = view.steps, view.step
        options = [(steps.name(one), one.key) for one in steps.steps] if steps else []
        self.stretch.offer([*options, ("the whole run", "run")], step.key if step else "run")
        self.stretch.setVisible(bool(options))
        self.table.setVisible(view.panel != "flame")

    def _group(self, by: str) -> None:
        self._by = by
        self.feed.sync()

    def _pick(self, row: Row) -> None:
        self.state.go(
            pick=row.target, **{"holder": row.target.path} if isinstance(row.target, HolderPick) else {}
        )

    def inputs(self, view: View) -> object:
        if view.step is not None or view.awaits_steps:
            return view.step, view.instant, self._by
        return view.subject.key, self._by, view.deep_sample, view.span, moments(view)

    def load(self, view: View) -> Breakdown:
        if view.awaits_steps:
            raise MemviewerError("Reading…")
        # A traced step knows of no holders.
        data = breakdown(view, None if view.step and self._by == "holder" else self._by)
        if not data.flame.bytes:
            raise MemviewerError(f"{data.caption}. Move the cursor, or press Esc to clear the range.")
        return data

    def present(self, data: Breakdown) -> None:
        view = self.state.view
        held = view.step is None and view.subject.run.kind != "snapshot"
        self.grouping.offer([(f"by {name}", name) for name in (*_GROUPINGS, *["holder"] * held)], data.by)
        self.caption.say(data.caption)
        largest = max(data.rows, key=lambda row: row.values[2])
        self.table.fill(data.rows, expand=[largest.key] * (len(largest.children) <= _MOST_UNFOLDED))
        self.chart.present(data.flame, data.colours)
