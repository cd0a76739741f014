"""Turn a journal's records into rows."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import numpy as np

from ..format import CODES, TABLES, storage
from ..journal import framing
from .rows import Batch, Rows, dtype, joined, taken

_TAG_SIZE = framing.TAG.size
_WRITABLE = TABLES.keys() - {table.name for table in storage.TABLES}
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


class _Layout(NamedTuple):
    table: str
    packed: np.dtype[Any]
    fixed: Rows


class Decoder:
    """Reads one journal. Tables and columns that it does not know are passed over."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._layouts: dict[bytes, _Layout | None] = {}
        self.born = 0
        self.problem = ""
        """Why records were left out."""
        self._newer = False

    def decode(self, bodies: list[bytes]) -> dict[str, Rows]:
        """The rows of each table, in the order in which they were written."""
        by_tag: dict[bytes, list[int]] = {}
        for place, body in enumerate(bodies):
            by_tag.setdefault(body[:_TAG_SIZE], []).append(place)
        pieces: dict[str, list[tuple[Any, Rows]]] = {}
        for tag in sorted(by_tag, key=lambda tag: (_number(tag) >= framing.FIRST_LAYOUT, _number(tag))):
            together = _number(tag) >= framing.FIRST_LAYOUT
            for places in [by_tag[tag]] if together else [[place] for place in by_tag[tag]]:
                try:
                    if _number(tag) == framing.HEADER and places != [0]:
                        raise ValueError  # only a segment's first record may say how to read the rest
                    for name, rows in self._rows(tag, [bodies[place] for place in places]).items():
                        pieces.setdefault(name, []).append((np.broadcast_to(places, len(rows)), rows))
                except _MALFORMED:
                    self.problem = self.problem or "a journal holds a malformed record"
        return {name: _in_order(name, its_pieces) for name, its_pieces in pieces.items()}

    def _rows(self, tag: bytes, bodies: list[bytes]) -> dict[str, Rows]:
        if self._newer:
            return {}
        if _number(tag) >= framing.FIRST_LAYOUT:
            if (layout := self._layouts[tag]) is None:
                return {}
            if set(map(len, bodies)) != {_TAG_SIZE + layout.packed.itemsize}:
                raise ValueError
            packed = np.frombuffer(b"".join(bodies), [("tag", "<I"), ("row", layout.packed)])["row"]
            return {layout.table: self._unpack(layout, packed, {})}
        text, _, data = bodies[0][_TAG_SIZE:].partition(b"\0")
        content = json.loads(text)
        if _number(tag) == framing.HEADER:
            self._newer = content["version"] > framing.VERSION
            self.born = int(content.get("born", 0))
            if self._newer:
                self.problem = "a journal comes from a newer version of memviewer"
        elif _number(tag) == framing.LAYOUT:
            self._layouts[framing.TAG.pack(content["tag"] & 0xFFFFFFFF)] = self._layout(content)
        elif _number(tag) == framing.BULK and (layout := self._layout(content)):
            return {layout.table: self._unpack(layout, np.frombuffer(data, layout.packed), content)}
        elif _number(tag) == framing.ROWS:
            tables = {name: rows for name, rows in content["tables"].items() if name in _WRITABLE}
            return {name: self._array(name, rows, content.get("stacks")) for name, rows in tables.items()}
        return {}

    def _array(self, name: str, rows: list[dict[str, Any]], stacks: list[Any]) -> Rows:
        for column in [column.name for column in TABLES[name].columns if column.kind == "stack"]:
            for row in rows:
                if row.get(column) is not None:
                    row[column] = stacks[row[column]]
        return self._batch.array(name, rows)

    def _layout(self, content: dict[str, Any]) -> _Layout | None:
        if content["table"] not in _WRITABLE:
            return None
        if not content["codes"] or not set(content["codes"]) <= set(CODES.values()):
            raise ValueError
        fields = [(name, "<" + code) for name, code in zip(content["columns"], content["codes"], strict=True)]
        return _Layout(
            content["table"], np.dtype(fields), self._batch.array(content["table"], [content["fixed"]])
        )

    def _unpack(self, layout: _Layout, packed: Rows, lists: dict[str, Any]) -> Rows:
        rows = np.frombuffer(bytearray(layout.fixed.tobytes()) * len(packed), dtype(layout.table))
        for name, kind, _ in TABLES[layout.table].columns:
            if name not in (layout.packed.names or ()):
                continue
            values = packed[name]
            if kind in ("text", "stack"):
                number: Any = self._batch.text if kind == "text" else self._batch.stack
                # A place past the end of the list stands for unknown.
                numbers = np.array([*map(number, lists.get(kind + "s", ())), 0])
                values = numbers[np.minimum(values, len(numbers) - 1)]
            rows[name] = values
        return rows


def _number(tag: bytes) -> int:
    return int.from_bytes(tag, "little")


def _in_order(name: str, pieces: list[tuple[Any, Rows]]) -> Rows:
    rows = joined(name, [rows for _, rows in pieces])
    if len(pieces) == 1:
        return rows
    return taken(rows, np.argsort(np.concatenate([places for places, _ in pieces]), kind="stable"))
