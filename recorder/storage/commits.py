"""The record that says how much of a live file may be read."""

from __future__ import annotations

from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import numpy.typing as npt

DATASET = "live/commits"
"""Two rows, written in turn, so that one is whole at any moment."""
NAMES = "live/tables"


class Commit(NamedTuple):
    number: int
    nanoseconds: int
    file_bytes: int
    last: int
    """1 when no commit will follow."""
    lengths: dict[str, int]
    checksums: dict[str, int]
    """CRC-32 of the committed rows of each table."""

    def packed(self) -> npt.NDArray[np.int64]:
        row = np.array([*self[:4], *self.lengths.values(), *self.checksums.values(), 0], "<i8")
        row[-1] = crc32(row[:-1].data)
        return row

    @classmethod
    def latest(cls, rows: npt.NDArray[Any], names: list[str]) -> Commit | None:
        whole = [
            row.tolist() for row in rows if len(row) == 5 + 2 * len(names) and row[-1] == crc32(row[:-1])
        ]
        if not whole:
            return None
        number, nanoseconds, file_bytes, last, *rest = max(whole)
        lengths, checksums = (dict(zip(names, rest[i:], strict=False)) for i in (0, len(names)))
        return cls(number, nanoseconds, file_bytes, last, lengths, checksums)
