"""The colours of blocks by category, age or line, and the legend for each."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from memviewer.common.palette import CYCLE, argb
from memviewer.gui.model.block_map import Pixels, blend
from memviewer.gui.model.layouts import line_of
from memviewer.gui.model.stacks import CATEGORY_LABELS
from memviewer.store.core.run import Run
from recorder.format.objects import CATEGORIES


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


def by_line(run: Run, stacks: Any, sizes: Any, dark: bool) -> Colouring:
    """The lines with the most bytes get a colour each. What has no size is not in use."""
    numbers, which = np.unique(stacks, return_inverse=True)
    lines = [line_of(run, number) for number in numbers.tolist()]
    totals: Counter[str] = Counter()
    for line, size in zip(
        lines, np.bincount(which.ravel(), sizes.ravel(), len(numbers)).tolist(), strict=True
    ):
        if line is not None:
            totals[line] += size
    top = sorted(line for line, _ in totals.most_common(len(CYCLE)))
    names = [*zip(top, CYCLE, strict=False), ("No line", "foreign"), ("Other lines", "used")]
    places = np.array([top.index(line) if line in top else -1 if line else len(top) for line in lines], int)
    return _from_names(names, np.where(sizes > 0, places[which].reshape(stacks.shape), -2), dark)


def by_age(order: Any, dark: bool) -> Colouring:
    youth = np.maximum(order, 0) / max(order.max(initial=0), 1)
    colours = blend(argb("indigo", dark), argb("sand", dark), youth)
    return Colouring(colours, [("Oldest", "indigo"), ("Newest", "sand")])
