"""The content of a table: its columns, its rows, and their order, filter and copy."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from memviewer.common.plain_text import inert_cell
from memviewer.common.units import counted
from memviewer.gui.model.text import literal, quantity


class TableColumn(NamedTuple):
    title: str
    kind: str = "text"
    """`text`, `bytes`, `change` (signed bytes), `count`, `step`, `batch` or `trend` (values to draw)."""
    bar: str = ""
    """The colour of a bar behind the number."""
    width: int = 0
    """In characters. 0 shares the room that is left."""


@dataclass(eq=False)
class Row:
    key: Hashable
    """The same from one load to the next, so that selection and expansion last."""
    values: tuple[Any, ...]
    """None is unknown."""
    target: Any = None
    """What a click on it stands for."""
    children: list[Row] = field(default_factory=list)
    tip: str = ""
    ink: str = "text"
    swatch: str = ""
    estimated: bool = False
    aside: int = 0
    """How many characters at the end of the first value are drawn fainter."""
    parent: Row | None = None
    place: int = 0


def cell_text(row: Row, number: int, column: TableColumn) -> str:
    value = row.values[number]
    if column.kind == "trend" or (value is None and column.kind == "text"):
        return ""
    if value is None or isinstance(value, str):
        return "\u2013" if value is None else literal(value)
    if column.kind in ("bytes", "change"):
        return ("~" if row.estimated and value else "") + quantity(
            value, "bytes", signed=column.kind == "change"
        )
    return counted(value, column.kind) if column.kind in ("step", "batch") else quantity(value, column.kind)


def arrange(
    rows: Iterable[Row], by: int, descending: bool, needle: str, parent: Row | None = None
) -> list[Row]:
    """Linked copies of the rows that match or lead to a match, in order. Unknown values come last."""
    kept = []
    for row in rows:
        matches = not needle or any(needle in v.lower() for v in (row.tip, *row.values) if isinstance(v, str))
        copy = replace(row, parent=parent)
        copy.children = arrange(row.children, by, descending, "" if matches else needle, copy)
        if matches or copy.children:
            kept.append(copy)
    if by >= 0:
        known = [row for row in kept if row.values[by] is not None]
        known.sort(key=lambda row: (isinstance(row.values[by], str), row.values[by]), reverse=descending)
        kept = known + [row for row in kept if row.values[by] is None]
    for place, row in enumerate(kept):
        row.place = place
    return kept


def flatten(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        yield row
        yield from flatten(row.children)


def as_text(columns: Sequence[TableColumn], rows: Iterable[Row]) -> str:
    """Tab-separated, with exact numbers, and with no cell that a spreadsheet would take for a formula."""

    def cell(value: Any) -> str:
        if isinstance(value, str):
            return inert_cell(literal(value))
        return "" if value is None else str(value)

    wanted = [number for number, column in enumerate(columns) if column.kind != "trend"]
    lines = [[column.title for column in columns], *(row.values for row in rows)]
    return "".join("\t".join(cell(line[number]) for number in wanted) + "\n" for line in lines)
