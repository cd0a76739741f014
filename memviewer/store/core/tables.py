"""Where a `Run` gets its rows from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from recorder.storage.rows import Rows

__all__ = ["Progress", "Rows", "Tables"]

Progress = Callable[[float | None, str], None]
"""Gets the fraction done, where that is known, and a few words. It may raise to cancel the work."""


class Tables(Protocol):
    """The tables of one source. Any thread may call. A table that is absent has no rows."""

    @property
    def live(self) -> bool:
        """Whether more rows may come."""

    def length(self, name: str) -> int: ...

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        """Rows never change once they are there. Do not write to them."""

    def refresh(self) -> bool:
        """Take in what was committed since the last call, and say whether anything changed."""

    def close(self) -> None: ...
