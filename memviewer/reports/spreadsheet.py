"""One table of a run as CSV."""

from __future__ import annotations

import csv
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from memviewer.common.errors import MemviewerError
from memviewer.common.plain_text import inert_cell
from memviewer.store.core.run import Run
from recorder.format import TABLES, Column, storage

_BATCH = 50_000


def write(run: Run, table: str | None, path: Path, progress: Callable[[float, str], None]) -> None:
    """Texts and stacks are spelled out, and what is unknown is left empty."""
    hidden = {table.name for table in storage.TABLES}
    filled = [name for name in TABLES if name not in hidden and "/" not in name and run.tables.length(name)]
    if table is None:
        usual = ("steps", "watch", "allocator_events", "allocator_samples")
        table = next((name for name in usual if name in filled), usual[0])
    if table not in filled:
        raise MemviewerError(
            f"{run.name} has no rows of a table {table!r}; it has {', '.join(filled) or 'none'}"
        )

    text = cache(lambda number: inert_cell(run.text(number)))
    stack = cache(
        lambda number: inert_cell(" < ".join(f"{f.file}:{f.line} {f.function}" for f in run.stack(number)))
    )

    def cells(column: Column, values: Any) -> list[Any]:
        if column.kind in ("text", "stack"):
            return list(map(text if column.kind == "text" else stack, values.tolist()))
        unknown = np.isnan(values) if values.dtype.kind == "f" else values == column.unknown
        return list(np.where(unknown, "", values.astype(str)).tolist())

    columns, length = TABLES[table].columns, run.tables.length(table)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(column.name for column in columns)
        for start in range(0, length, _BATCH):
            progress(start / length, f"Writing {table}")
            rows = run.rows(table, start, min(start + _BATCH, length))
            writer.writerows(zip(*(cells(column, rows[column.name]) for column in columns), strict=True))
