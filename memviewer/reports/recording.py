"""A run as a new recording, which has only the texts that the run shows: masked, and perhaps anonymized."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from memviewer.common.errors import MemviewerError
from memviewer.store.core.memory import dtype
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Rows
from recorder.format import TABLES
from recorder.storage.repack import repack

_SCANNED_ROWS = 1 << 18


class _Shown:
    """The tables of a run, with its texts as `Run.text` gives them. One that no row uses is left empty."""

    def __init__(self, run: Run) -> None:
        self._tables, used = run.tables, set[int]()
        for name, table in TABLES.items():
            columns = [column.name for column in table.columns if column.kind == "text"]
            for start in range(0, run.tables.length(name) if columns else 0, _SCANNED_ROWS):
                rows = run.tables.read(name, start, start + _SCANNED_ROWS)
                used.update(*(np.unique(rows[column]).tolist() for column in columns))
        texts = [run.text(one).encode() if one in used else b"" for one in range(run.tables.length("texts"))]
        self._own = {
            "texts": np.cumsum([len(text) for text in texts], dtype="<i8").view(dtype("texts")),
            "text_bytes": np.frombuffer(b"".join(texts), dtype("text_bytes")),
        }

    def length(self, name: str) -> int:
        return len(self._own[name]) if name in self._own else self._tables.length(name)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        return self._own[name][start:stop] if name in self._own else self._tables.read(name, start, stop)


def write(run: Run, path: Path, progress: Callable[[float | None, str], None]) -> None:
    if run.kind == "snapshot":
        raise MemviewerError("a snapshot is no recording; --format torch-snapshot exports it")
    repack(_Shown(run), str(path), os.urandom(8).hex(), lambda fraction: progress(fraction, "Writing"))
