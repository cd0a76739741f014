"""The holder tree, its change between two deep samples, and the tensors under a holder."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import Qt

from memviewer.analysis.common.holder_tree import HolderNode, find, holder_tree, walk
from memviewer.common.errors import MemviewerError
from memviewer.common.units import format_bytes
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.layouts import line_of, no_samples
from memviewer.gui.model.picks import HolderPick, TensorPick
from memviewer.gui.model.rows import Row, TableColumn
from memviewer.gui.model.state import View
from memviewer.gui.model.text import tensor_type
from memviewer.gui.widgets.controls import Choice, column, label, search_box, splitter
from memviewer.gui.widgets.feed import Feed
from memviewer.gui.widgets.panel import Panel
from memviewer.gui.widgets.table import TableView
from memviewer.store.core.run import Run
from recorder.format.objects import CATEGORIES

_HOLDERS = (
    TableColumn("Holder"),
    TableColumn("Retained", "bytes", "used", 10),
    TableColumn("Growth", "change", "leak", 10),
    TableColumn("Items", "count", width=7),
    TableColumn("Age", "steps", width=10),
)
_TENSORS = (
    TableColumn("Tensor"),
    TableColumn("Count", "count", width=6),
    TableColumn("Size", "bytes", "used", 8),
)


class _Tree(NamedTuple):
    roots: list[HolderNode]
    rows: list[Row]
    expand: list[Hashable]
    complete: bool


def _row(run: Run, holder: HolderNode) -> Row:
    kind = run.text(holder.row["type"])
    values = (f"{holder.name}   {kind}", holder.retained, holder.growth, holder.items, holder.age)
    return Row(
        holder.path,
        values,
        children=[_row(run, child) for child in holder.children],
        tip=holder.path,
        ink="muted" if holder.gone or run.text(holder.row["origin"]) == "library" else "text",
        estimated=bool(holder.row["estimated"] > 0),
        aside=len(kind),
    )


def _tree(view: View) -> _Tree:
    subject, sample = view.subject, view.deep_sample
    if sample is None or subject.run.kind == "snapshot":
        raise MemviewerError(no_samples(subject))
    roots = holder_tree(subject.run, subject.index, sample, view.earlier_sample)
    # Opens the way down to where the most has accumulated.
    expand: list[Hashable] = []
    level = roots
    while level:
        grown = max(level, key=lambda holder: holder.growth or 0)
        if (grown.growth or 0) <= 0 or (grown.items_growth or 0) > 0:
            break
        expand.append(grown.path)
        level = grown.children
    complete = subject.samples["complete"][subject.samples["sample"] == sample][0] != 0
    return _Tree(roots, [_row(subject.run, root) for root in roots], expand, complete)


def _tensors(view: View) -> tuple[list[Row], str]:
    """Those under the chosen holder, or all; alike ones are one row. And a note, if some are missing."""
    subject, run, sample = view.subject, view.subject.run, view.deep_sample
    if sample is None:
        return [], ""
    rows = run.sample_rows("storages", subject.index, sample)
    usage = subject.usage[subject.usage["sample"] == sample]
    whole = sum(int(usage[category].clip(0).sum()) for category in CATEGORIES)
    if view.holder is not None:
        holder = find(holder_tree(run, subject.index, sample), view.holder)
        rows = rows[np.isin(rows["holder"], [one.row["holder"] for one in walk([holder] if holder else [])])]
        whole = 0 if holder is None else int(holder.row["tensor_bytes"])
    listed = int(rows["bytes"].sum())
    note = f"A sample of them: {format_bytes(listed)} of {format_bytes(whole)}." * (listed < 0.99 * whole)
    if view.span is not None and view.earlier_sample is not None:
        rows = rows[
            rows["first_step"] >= subject.samples["step"][subject.samples["sample"] == view.earlier_sample][0]
        ]
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        pick, category = (
            TensorPick(sample, run.text(row["device"]), int(row["address"])),
            run.text(row["category"]),
        )
        line = line_of(run, row["stack"]) or ""
        values = (f"{tensor_type(run, row)}   {line}", 1, int(row["bytes"]))
        swatch = category if category in CATEGORIES else "used"
        tip = f"{category} on {pick.device}: {values[0]}"
        groups.setdefault(tip, []).append(Row(pick, values, pick, tip=tip, swatch=swatch, aside=len(line)))
    result = []
    for key, (first, *rest) in groups.items():
        alike = [first, *rest]
        values = (first.values[0], len(alike), sum(row.values[2] for row in alike))
        group = Row(key, values, first.target, alike, first.tip, swatch=first.swatch, aside=first.aside)
        result.append(group if rest else first)
    return result, note


class Leaks(Panel[_Tree]):
    def __init__(self, session: OpenRuns) -> None:
        state = session.state
        self.holders = TableView(
            state, _HOLDERS, lambda row: state.go(pick=HolderPick(row.tip), holder=row.tip), sort=1
        )
        self.tensors = TableView(state, _TENSORS, lambda row: state.go(pick=row.target), sort=2)
        self.note = label(style="footnote")
        side = column(self.tensors, self.note, stretching=self.tensors)
        super().__init__(
            session, splitter(Qt.Orientation.Horizontal, "leaks", (self.holders, 60), (side, 40))
        )
        self._roots: list[HolderNode] = []
        self._followed: str | None = None
        self.now = Choice("The deep sample to show", state.show_sample)
        self.since = Choice("The deep sample to count growth from", lambda sample: state.go(baseline=sample))
        self.search = search_box("Filter")
        self.search.textChanged.connect(self.holders.filter)
        self.search.textChanged.connect(self.tensors.filter)
        self.bar.lead(label("At", "muted"), self.now, label("growth since", "muted"), self.since)
        self.bar.add(self.search)
        Feed(
            self,
            session,
            lambda view: (*self.inputs(view), view.holder, view.span is None),
            _tensors,
            self._list_tensors,
            lambda reason: self.tensors.fill([], reason),
        )
        state.listen(self._follow)

    def inputs(self, view: View) -> tuple[object, ...]:
        return view.subject.key, view.deep_sample, view.earlier_sample, len(view.subject.samples)

    def load(self, view: View) -> _Tree:
        return _tree(view)

    def present(self, data: _Tree) -> None:
        view = self.state.view
        samples = [(view.subject.sample_name(n), n) for n in view.subject.samples["sample"].tolist()]
        self.now.offer(samples, view.deep_sample)
        self.since.offer(samples, view.earlier_sample)
        self.caption.say("" if data.complete else "The search met its deadline, so holders may be missing.")
        self._roots, self._followed = data.roots, None
        self.holders.fill(data.rows, "No name in the program held memory at this deep sample.", data.expand)
        self._follow(view)

    def _follow(self, view: View) -> None:
        if view.holder != self._followed:
            self._followed = view.holder
            holder = None if view.holder is None else find(self._roots, view.holder)
            self.holders.select(holder and holder.path)

    def _list_tensors(self, data: tuple[list[Row], str]) -> None:
        self.tensors.fill(data[0], self._no_tensors())
        self.note.setText(data[1])
        self.note.setVisible(bool(data[1]))

    def _no_tensors(self) -> str:
        view = self.state.view
        new = " made in the dragged range" if view.span else ""
        return f"No tensor{new} is listed under this holder." if view.holder else f"No tensor{new} was alive."
