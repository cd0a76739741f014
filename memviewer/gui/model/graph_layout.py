"""Where the boxes of a retained graph go. Autograd graphs have no cycles, so neither has the drawing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    type: str
    again: bool = False
    """It stands for later nodes of a type that already has a box, as where layers or steps repeat."""


class GraphLayout(NamedTuple):
    places: dict[Box, tuple[int, float]]
    """A column, and a row counted from the middle."""
    arrows: list[tuple[Box, Box]]
    """Each leads to a later column."""


def lay_out(types: Sequence[str], edges: Sequence[tuple[str, str]]) -> GraphLayout:
    """`types` are in the order in which a walk from the holder meets them."""
    inputs: dict[str, list[str]] = {kind: [] for kind in types}
    for source, target in edges:
        if source in inputs and target in inputs:
            inputs[source].append(target)
    arrows: list[tuple[Box, Box]] = []
    finished: list[Box] = []
    on_the_way: set[str] = set()

    def visit(kind: str) -> None:
        on_the_way.add(kind)
        for target in inputs[kind]:
            arrows.append((Box(kind), Box(target, again=target in on_the_way)))
            if target not in on_the_way and Box(target) not in finished:
                visit(target)
        on_the_way.remove(kind)
        finished.append(Box(kind))

    for kind in types:
        if Box(kind) not in finished:
            visit(kind)
    columns: dict[Box, int] = {}
    for box in [*reversed(finished), *dict.fromkeys(target for _, target in arrows if target.again)]:
        columns[box] = max((columns[source] + 1 for source, target in arrows if target == box), default=0)
    places: dict[Box, tuple[int, float]] = {}
    for column in sorted(set(columns.values())):
        level = {}
        for box in (box for box in columns if columns[box] == column):
            before = [places[source][1] for source, target in arrows if target == box]
            level[box] = sum(before) / max(len(before), 1)
        for row, box in enumerate(sorted(level, key=level.__getitem__)):
            places[box] = column, row - (len(level) - 1) / 2
    return GraphLayout(places, arrows)
