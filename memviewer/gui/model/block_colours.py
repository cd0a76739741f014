"""The colours of blocks by category, age or line, and the legend for each."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from memviewer.common.palette import CYCLE, argb
from memviewer.gui.model.block_map import Pixels, blend
from memviewer.gui.model.layouts import line_of
from memviewer.gui.model.stacks import CATEGORY_LABELS
from memviewer.gui.model.subject import Subject
from recorder.format.allocator import Action
from recorder.format.objects import CATEGORIES

_LOOKS = 9


class Colouring(NamedTuple):
    colours: Pixels
    legend: list[tuple[str, str]]
    """Labels with the names of their colours."""


def _from_names(names: list[tuple[str, str]], which: Any, dark: bool) -> Colouring:
    """`which` indexes `names`, where -1 is the last. -2 is in no legend."""
    present = np.bincount(which[which > -2] % len(names), minlength=len(names)) > 0
    palette = np.array([argb(colour, dark) for _, colour in names], np.uint32)
    return Colouring(
        palette[np.maximum(which, -1)], [name for name, seen in zip(names, present, strict=True) if seen]
    )


def by_category(categories: Any, used: Any, dark: bool) -> Colouring:
    names = [*((CATEGORY_LABELS[category], category) for category in CATEGORIES), ("Unclassified", "used")]
    return _from_names(names, np.where(used, categories, -2), dark)


def coloured_lines(subject: Subject) -> list[str]:
    """Those with most bytes over the whole run, so that a line keeps its colour wherever one looks."""

    def rank() -> list[str]:
        allocator, trace, totals = subject.allocator, subject.trace, Counter[str]()
        events = np.linspace(0, trace.length - 1, _LOOKS).astype(int).tolist() if trace else []
        contents = [trace.content(event) for event in {*events, subject.peak_event or 0}] if trace else []
        states = [rows[rows["action"] == Action.BLOCK] for rows in contents]
        if allocator is not None and allocator.samples:
            states.append(allocator.at_sample(allocator.samples[-2:][0]).blocks)
        for blocks in states:
            numbers, which = np.unique(blocks["stack"], return_inverse=True)
            for number, size in zip(
                numbers.tolist(), np.bincount(which, blocks["size"]).tolist(), strict=True
            ):
                if line := line_of(subject.run, number):
                    totals[line] += size
        return [line for line, _ in totals.most_common(len(CYCLE))]

    return subject.lasting("coloured lines", len(subject.axes.windows), rank)


def by_line(subject: Subject, stacks: Any, used: Any, dark: bool) -> Colouring:
    numbers, which = np.unique(stacks, return_inverse=True)
    top, lines = coloured_lines(subject), [line_of(subject.run, number) for number in numbers.tolist()]
    names = [*zip(top, CYCLE, strict=False), ("No line", "foreign"), ("Other lines", "used")]
    places = np.array([top.index(line) if line in top else -1 if line else len(top) for line in lines], int)
    return _from_names(names, np.where(used, places[which].reshape(stacks.shape), -2), dark)


def by_age(order: Any, dark: bool) -> Colouring:
    youth = np.maximum(order, 0) / max(order.max(initial=0), 1)
    colours = blend(argb("indigo", dark), argb("sand", dark), youth)
    return Colouring(colours, [("Oldest", "indigo"), ("Newest", "sand")])
