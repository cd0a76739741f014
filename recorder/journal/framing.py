"""The binary layout of a journal's segments and records.

A journal is a series of segment files. A segment is a series of records, and can be read alone: it starts
with a HEADER and the LAYOUTs in use. A record is its body's length, the complement of that, the body's
CRC-32, and then the body, which starts with a tag.
"""

from __future__ import annotations

import json
import re
import struct
from typing import Any, NamedTuple
from zlib import crc32

from ..format import TABLES
from ..format.masking import masked, own_credentials

VERSION = 1

FRAME = struct.Struct("<iiI")
TAG = struct.Struct("<I")
LARGEST_RECORD = 1 << 28

HEADER = 0
"""JSON: `version`, and `born` to tell the process from others with its pid."""
ROWS = 1
"""JSON: `tables` of rows, whose stacks are places in `stacks`."""
LAYOUT = 2
"""JSON: the `table`, `columns`, `codes` and `fixed` values of the packed rows that carry `tag`."""
BULK = 3
"""JSON as for a layout, with `stacks` and `texts`; then a zero byte and packed rows."""
FIRST_LAYOUT = 16
"""Tags from here on are followed by one packed row."""


class SegmentHeader(NamedTuple):
    opened: int
    """When the journal was opened, in Unix nanoseconds. With `pid` it names the journal."""
    pid: int
    number: int

    @property
    def name(self) -> str:
        return f"{self.opened}-{self.pid}.{self.number}"

    @classmethod
    def named(cls, name: str) -> SegmentHeader | None:
        match = re.fullmatch(r"([0-8]?[0-9]{1,18})-([0-9]{1,9})\.([0-9]{1,9})", name)
        return cls(*map(int, match.groups())) if match else None


def _plain(value: Any) -> Any:
    """Convert numpy's numbers and the like for JSON."""
    return value.__index__() if hasattr(value, "__index__") else float(value)


_encode = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False).encode


_TEXTS = {name: [c.name for c in table.columns if c.kind == "text"] for name, table in TABLES.items()}
_CREDENTIALS = own_credentials()


def _masked_rows(table: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The writer masks all texts, but a journal outlives a kill. Only this process knows its own secrets."""
    columns = _TEXTS.get(table, ())
    texts = {text for row in rows for column in columns if type(text := row.get(column)) is str}
    safe = {text: changed for text in texts if (changed := masked(text, _CREDENTIALS)) != text}
    if not safe:
        return rows
    return [{key: safe.get(v, v) if type(v) is str else v for key, v in row.items()} for row in rows]


def record(tag: int, content: dict[str, Any], tail: bytes = b"") -> bytes:
    if "tables" in content:
        tables = {name: _masked_rows(name, rows) for name, rows in content["tables"].items()}
        content = {**content, "tables": tables}
    elif "fixed" in content:
        content = {**content, "fixed": _masked_rows(content["table"], [content["fixed"]])[0]}
    body = TAG.pack(tag) + _encode(content).encode() + tail
    if len(body) > LARGEST_RECORD:
        raise ValueError(f"a record of {len(body):,} bytes is too large")
    return framed(body)


def framed(body: bytes) -> bytes:
    return FRAME.pack(len(body), ~len(body), crc32(body)) + body
