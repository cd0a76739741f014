"""An instant by module, line or category: as the rows of a table, and as a flame graph."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np

from memviewer.analysis import flame
from memviewer.analysis.common.holder_tree import HolderNode, holder_tree
from memviewer.analysis.flame import Flame
from memviewer.common.errors import MemviewerError
from memviewer.common.units import counted
from memviewer.gui.model.instants import Group, instant_at
from memviewer.gui.model.layouts import no_samples
from memviewer.gui.model.picks import HolderPick, StackPick
from memviewer.gui.model.rows import Row
from memviewer.gui.model.state import View
from memviewer.store.core.run import Run

_NO_MODULE, _NO_LINE = "in no module", "at no line of yours"
_MOST_GROUPS = 40


class Breakdown(NamedTuple):
    by: str
    rows: list[Row]
    """Their values are a name, a count and bytes."""
    flame: Flame
    colours: dict[str, str]
    """For the labels in `flame` that are categories."""
    caption: str


def breakdown(view: View, by: str | None) -> Breakdown:
    """With no `by`: by module, or by line where most of the memory has no module."""
    if by == "holder":
        return _by_holder(view)
    run, (groups, caption) = view.subject.run, instant_at(view)
    if by is None:
        by = "module" if sum(g.bytes * (1 if g.module else -1) for g in groups) > 0 else "line"
    sections: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        sections.setdefault(_section(group, by), []).append(group)
    rows = [_row(run, by, *name, members) for name, members in sections.items()]
    return Breakdown(by, rows, _flame(run, groups, by), {g.category: g.colour for g in groups}, caption)


def _place(group: Group) -> str:
    return f"{PureWindowsPath(group.site.file).name}:{group.site.line}" if group.site else ""


def _section(group: Group, by: str) -> tuple[str, str]:
    """Its name, and the fainter text after that."""
    if by == "line":
        site = group.site
        return (_place(group), site.text(real=True)) if site else (_NO_LINE, "")
    return (group.category if by == "category" else group.folded or _NO_MODULE), ""


def _row(run: Run, by: str, name: str, aside: str, groups: list[Group]) -> Row:
    alike: dict[tuple[str, str, str], list[Group]] = {}
    for group in groups:
        where = _place(group) if by == "module" else group.folded or _place(group) * (by != "line")
        alike.setdefault((group.what, where, group.category), []).append(group)

    def summed(key: object, text: str, faint: str, members: list[Group], swatch: str) -> Row:
        size, counts = sum(one.bytes for one in members), [one.number for one in members if one.number]
        pick = StackPick(text, size, run.stack(members[0].stack), whole=len({g.stack for g in members}) == 1)
        values = (f"{text}   {faint}", sum(counts) or None, size)
        return Row((by, name, key), values, pick, tip=values[0], swatch=swatch, aside=len(faint))

    ranked = sorted(alike.items(), key=lambda pair: -sum(one.bytes for one in pair[1]))
    row = summed(aside, name, aside, groups, groups[0].colour * (by == "category"))
    row.children = [summed(key, *key[:2], own, own[0].colour) for key, own in ranked[:_MOST_GROUPS]]
    if rest := [group for _, own in ranked[_MOST_GROUPS:] for group in own]:
        row.children.append(summed(None, counted(len(ranked) - _MOST_GROUPS, "smaller kind"), "", rest, ""))
    return row


def _flame(run: Run, groups: list[Group], by: str) -> Flame:
    if by == "line":
        return flame.by_stack(
            run, np.array([g.stack for g in groups], int), np.array([g.bytes for g in groups])
        )
    root = Flame("All", sum(group.bytes for group in groups))
    stacks = {number: run.stack(number) for number in {group.stack for group in groups}}
    for group in groups:
        if by == "module":
            path = [*(group.module or _NO_MODULE).split("."), group.category]
        else:
            path = [group.category, group.folded or _place(group) or _NO_MODULE]
        node = root
        for label in (*path, group.what):
            node = node.child(label, group.bytes)
        node.stack = node.stack or stacks[group.stack]
    return root


def _by_holder(view: View) -> Breakdown:
    subject, sample, growth = view.subject, view.deep_sample, view.span is not None
    if sample is None or subject.run.kind == "snapshot":
        raise MemviewerError(no_samples(subject))
    roots = holder_tree(subject.run, subject.index, sample, view.earlier_sample)

    def rows(holders: list[HolderNode]) -> list[Row]:
        sizes = ((one, (one.growth or 0) if growth else one.retained) for one in holders)
        return [
            Row(one.path, (one.name, None, size), HolderPick(one.path), rows(one.children), one.path)
            for one, size in sizes
            if size > 0
        ]

    what = "Gained in the dragged range, up to" if growth else "Held at"
    caption = f"{what} {subject.sample_name(sample)}, on all devices"
    return Breakdown("holder", rows(roots), flame.by_holder(subject.run, roots, growth), {}, caption)
