"""A run as a new recording, which has only the texts that the run shows: masked, and perhaps anonymized."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from memviewer.common.errors import MemviewerError
from memviewer.store.core.run import Run
from recorder.format import TABLES
from recorder.storage.repack import repack
from recorder.storage.rows import Overlay, text_tables

_SCANNED_ROWS = 1 << 18


def _shown(run: Run) -> Overlay:
    """The tables of a run, with its texts as `Run.text` gives them. One that no row uses is left empty."""
    used = set[int]()
    for name, table in TABLES.items():
        columns = [column.name for column in table.columns if column.kind == "text"]
        for start in range(0, run.tables.length(name) if columns else 0, _SCANNED_ROWS):
            rows = run.tables.read(name, start, start + _SCANNED_ROWS)
            used.update(*(np.unique(rows[column]).tolist() for column in columns))
    texts = [run.text(one).encode() if one in used else b"" for one in range(run.tables.length("texts"))]
    return Overlay(run.tables, text_tables(texts))


def write(run: Run, path: Path, progress: Callable[[float | None, str], None]) -> None:
    if run.kind == "snapshot":
        raise MemviewerError("a snapshot is no recording; --format torch-snapshot exports it")
    repack(_shown(run), str(path), os.urandom(8).hex(), lambda fraction: progress(fraction, "Writing"))
