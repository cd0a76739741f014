"""How a table of the file format is declared."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

UNKNOWN = -1
"""What an integer column holds when its value is not known. A float column holds NaN."""

# Kind of column -> its code for `struct` and numpy. `text` and `stack` are row numbers of other tables.
CODES = {"i1": "b", "i4": "i", "i8": "q", "u1": "B", "f4": "f", "f8": "d", "text": "I", "stack": "I"}


class TextEnum(str, Enum):
    """Its members are their values, also when printed, like `enum.StrEnum` from Python 3.11."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class Column(NamedTuple):
    name: str
    kind: str
    doc: str

    @property
    def unknown(self) -> float:
        if self.kind in ("f4", "f8"):
            return math.nan
        return UNKNOWN if self.kind.startswith("i") else 0


class Table(NamedTuple):
    name: str
    doc: str
    columns: tuple[Column, ...]
    series_key: tuple[str, ...] = ()
    """For a table that grows with the run's length: the columns that tell its series apart."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)


class Frame(NamedTuple):
    """One frame of a stack. A stack is a tuple of these, innermost first."""

    file: str
    line: int
    function: str
    user: bool
    """The user's own code, as against a library's."""


Stack = tuple[Frame, ...]

PROCESS = Column("process", "i4", "The process, numbered from 0 in order of appearance.")
STEP = Column("step", "i8", "Steps that the process had completed.")
TIME = Column("time", "f8", "Unix time in seconds.")
SAMPLE = Column("sample", "i4", "The deep sample, numbered from 0 within its process.")
DEVICE = Column("device", "text", "`cpu`, `cuda:0`, ...")


def table(name: str, doc: str, *columns: Column | tuple[str, str, str], key: tuple[str, ...] = ()) -> Table:
    return Table(name, doc, tuple(Column(*column) for column in columns), key)
