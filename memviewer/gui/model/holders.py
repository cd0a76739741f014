"""The tables of the Growth view: who holds the memory, and what that consists of."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memviewer.analysis.common.holder_tree import HolderNode, find, holder_tree, walk
from memviewer.common.errors import MemviewerError
from memviewer.common.units import format_bytes
from memviewer.gui.model.growth import CONTENT_LABELS, shares_in, size_at, unheld_label
from memviewer.gui.model.layouts import line_of, no_samples
from memviewer.gui.model.picks import HolderPick, TensorPick
from memviewer.gui.model.rows import Row
from memviewer.gui.model.state import View
from memviewer.gui.model.text import tensor_type
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Rows
from recorder.format.objects import CATEGORIES

_COUNTS = {"tensor_bytes": "tensors", "node_bytes": "nodes"}


class Holders(NamedTuple):
    roots: list[HolderNode]
    rows: list[Row]
    """Their values are a name, retained bytes, growth, items and age."""
    expand: list[Hashable]
    caption: str


def _row(run: Run, holder: HolderNode, name: str = "") -> Row:
    kind = run.text(holder.row["type"])
    return Row(
        holder.path,
        (f"{name or holder.name}   {kind}", holder.retained, holder.growth, holder.items, holder.age),
        HolderPick(holder.path),
        [_row(run, child) for child in holder.children],
        tip=holder.path,
        ink="muted" if holder.gone or run.text(holder.row["origin"]) == "library" else "text",
        estimated=bool(holder.row["estimated"] > 0),
        aside=len(kind),
    )


def _roots(view: View) -> list[HolderNode]:
    subject, sample = view.subject, view.deep_sample
    return [] if sample is None else holder_tree(subject.run, subject.index, sample, view.earlier_sample)


def _without(holder: HolderNode, paths: tuple[str, ...]) -> HolderNode:
    inner = [one for one in walk(holder.children) if one.path in paths]
    if not inner:
        return holder
    row = holder.row.copy()
    for column in (*CONTENT_LABELS, *_COUNTS.values()):
        row[column] -= sum(max(one.row[column], 0) for one in inner)
    return replace(
        holder,
        row=row,
        retained=holder.retained - sum(one.retained for one in inner),
        growth=holder.growth and holder.growth - sum(one.growth or 0 for one in inner),
        children=[_without(child, paths) for child in holder.children if child.path not in paths],
    )


def _of_finding(view: View, roots: list[HolderNode]) -> tuple[list[HolderNode], int]:
    """Its holders at the deep sample, and the bytes that its chart has beyond them."""
    shares, by_path = shares_in(view), {one.path: one for one in walk(roots)}
    holders = [_without(by_path[s.holder], s.without) for s in shares if s.holder in by_path]
    x = view.cursor
    if view.finding and view.finding.sample == view.deep_sample and holders:
        return holders, (view.finding.bytes or 0) - sum(holder.retained for holder in holders)
    if holders and view.deep_sample is not None:
        x = view.subject.sample_place(view.deep_sample, view.axis) or 0
    return holders, round(sum(size_at(view, s, np.array([x]))[0] for s in shares if s.holder is None))


def holder_rows(view: View, everything: bool) -> Holders:
    """Those of the finding in the verdict, which sum to its chart, unless `everything` is wanted."""
    subject, run, roots, shares = view.subject, view.subject.run, _roots(view), shares_in(view)
    cut_short = (subject.samples["complete"][subject.samples["sample"] == view.deep_sample] == 0).any()
    caption = "This dump is not complete, so holders may be missing." * bool(cut_short)
    if view.finding and shares and not everything:
        roots, rest = _of_finding(view, roots)
        rows = [_row(run, holder, holder.path) for holder in roots]
        if not any(share.holder for share in shares):
            values = (unheld_label(view.finding), rest, None, None, None)
            rows.append(Row("unheld", values, view.finding, swatch="outside", estimated=True))
        caption = f"{format_bytes(sum(row.values[1] for row in rows))} in all. {caption}"
        return Holders(roots, rows, [one.path for one in walk(roots)] if len(roots) == 1 else [], caption)
    if view.deep_sample is None or run.kind == "snapshot":
        raise MemviewerError(no_samples(subject))
    # Opens the way down to where the most has accumulated.
    expand: list[Hashable] = []
    level = roots
    while level:
        grown = max(level, key=lambda holder: holder.growth or 0)
        if (grown.growth or 0) <= 0 or (grown.items_growth or 0) > 0:
            break
        expand.append(grown.path)
        level = grown.children
    return Holders(roots, [_row(run, root) for root in roots], expand, caption)


def content_rows(view: View, everything: bool) -> list[Row]:
    """What the chosen holder keeps, or else all that are listed. Values are a name, a count and bytes."""
    subject, sample, holders = view.subject, view.deep_sample, _roots(view)
    if sample is None:
        return []
    if shares_in(view) and not everything:
        holders, _ = _of_finding(view, holders)
    if view.holder is not None:
        holders = [one for one in [find(holders, view.holder)] if one]
    holders = [holder for holder in holders if not holder.gone]
    storages = subject.run.sample_rows("storages", subject.index, sample)
    storages = storages[
        np.isin(storages["holder"], [one.row["holder"] for one in walk(holders) if not one.gone])
    ]
    rows = []
    for column, (label, colour) in CONTENT_LABELS.items():
        size, count = (
            sum(max(int(h.row[c]), 0) for h in holders) for c in (column, _COUNTS.get(column, column))
        )
        if size:
            row = Row(column, (label, count if column in _COUNTS else None, size), swatch=colour)
            row.estimated = column == "node_bytes" or any(one.row["estimated"] > 0 for one in holders)
            rows.append(row)
    if tensors := _tensor_rows(view, sample, storages):
        whole = sum(row.values[2] for row in rows if row.key in ("tensor_bytes", "saved_bytes"))
        rows = _with_tensors(rows, tensors, whole if view.span is None else 0)
    return rows


def _with_tensors(rows: list[Row], tensors: list[Row], whole: int) -> list[Row]:
    """A sample does not say which of its tensors only a graph holds, so the two kinds share one list."""
    kinds = [row for row in rows if row.key in ("tensor_bytes", "saved_bytes")]
    if not kinds:
        return rows
    parent, listed = kinds[0], sum(row.values[2] for row in tensors)
    if len(kinds) > 1:
        saved = f"{format_bytes(kinds[1].values[2])} of it saved for backward"
        values = (f"Tensors   {saved}", None, sum(row.values[2] for row in kinds))
        parent = replace(parent, values=values, aside=len(saved))
    parent.children = tensors
    if whole > listed:
        shown, count = sum(row.values[1] for row in tensors), parent.values[1]
        values = ("Not listed one by one", count - shown if count and count > shown else None, whole - listed)
        tip = f"This sample is partial: it lists {shown:,} of these tensors, and only sums the rest."
        parent.children.append(Row("unlisted", values, tip=tip, ink="muted", estimated=True))
    return [parent, *(row for row in rows if row not in kinds)]


def _tensor_rows(view: View, sample: int, storages: Rows) -> list[Row]:
    """Like ones are one row. With a dragged range, only those made in it."""
    run, samples = view.subject.run, view.subject.samples
    if view.span is not None and view.earlier_sample is not None:
        storages = storages[
            storages["first_step"] >= samples["step"][samples["sample"] == view.earlier_sample][0]
        ]
    groups: dict[Hashable, list[Row]] = {}
    for row in storages:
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
    for key, alike in groups.items():
        values = (alike[0].values[0], len(alike), sum(row.values[2] for row in alike))
        result.append(
            replace(alike[0], key=key, values=values, children=alike) if len(alike) > 1 else alike[0]
        )
    return result
