"""Several files as one run."""

from __future__ import annotations

import bisect
import dataclasses
import threading
from typing import Any

import numpy as np

from memviewer.common.errors import MemviewerError
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Process, Run, Series
from memviewer.store.core.tables import Rows
from recorder.format import TABLES, storage
from recorder.storage.rows import joined

_SHARED = {table.name for table in storage.TABLES}


class _Part:
    """A file, and what its numbers are in the whole."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.lengths = dict.fromkeys(TABLES.keys() - _SHARED, 0)
        self.texts, self.stacks = np.zeros(1, "u4"), np.zeros(1, "u4")
        self.processes: dict[int, int] = {}

    def learn(self, shared: MemoryTables) -> None:
        run = self.run
        new = range(len(self.texts), run.tables.length("texts"))
        self.texts = np.append(self.texts, np.array([shared.text(run.text(n)) for n in new], "u4"))
        if rows := run.tables.read("stacks", len(self.stacks)).tolist():
            stacks = self.stacks.tolist()
            for caller, file, line, function, user in rows:
                caller = stacks[caller] if caller < len(stacks) else 0
                stacks.append(shared.frame(caller, run.text(file), line, run.text(function), user))
            self.stacks = np.array(stacks, "u4")

    def read(self, name: str, start: int, stop: int) -> Rows:
        rows = self.run.tables.read(name, start, stop).copy()
        for column, kind, _ in TABLES[name].columns:
            if kind in ("text", "stack"):
                numbers = self.texts if kind == "text" else self.stacks
                if rows[column].max(initial=0) >= len(numbers):
                    raise MemviewerError(
                        f"{self.run.name} is damaged: it refers to a {kind} that it does not have"
                    )
                rows[column] = numbers[rows[column]]
            elif column == "process":
                own, places = np.unique(rows[column], return_inverse=True)
                rows[column] = np.array([self.processes.get(n, -1) for n in own.tolist()], "i4")[places]
        return rows


class MergedTables:
    """The rows of the files, in the order in which we learnt of them. It has no zoom levels."""

    def __init__(self, runs: list[Run]) -> None:
        self.parts = [_Part(run) for run in runs]
        self.origins: list[tuple[Run, int]] = []
        """For each process: its file, and its number there."""
        self._shared = MemoryTables()
        self._pieces: dict[str, list[tuple[int, _Part, int]]] = {}
        """Where a piece ends in the whole, its part, and where it ends there."""
        self._lock = threading.RLock()
        for part in self.parts:
            self._take_in(part)

    @property
    def live(self) -> bool:
        return any(part.run.live for part in self.parts)

    def refresh(self) -> bool:
        with self._lock:
            changed = [part.run.refresh() for part in self.parts]
            for part in self.parts:
                self._take_in(part)
            return any(changed)

    def _take_in(self, part: _Part) -> None:
        part.learn(self._shared)
        for own in part.run.tables.read("processes", part.lengths["processes"])["process"].tolist():
            if own not in part.processes:
                self.origins.append((part.run, own))
                part.processes[own] = len(self.origins) - 1
        for name, had in part.lengths.items():
            if (has := part.run.tables.length(name)) > had:
                self._pieces.setdefault(name, []).append((self.length(name) + has - had, part, has))
                part.lengths[name] = has

    def length(self, name: str) -> int:
        if name in _SHARED:
            with self._lock:
                return self._shared.length(name)
        return self._pieces[name][-1][0] if self._pieces.get(name) else 0

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        if name in _SHARED:
            with self._lock:
                return self._shared.read(name, start, stop)
        start, stop, _ = slice(start, stop).indices(self.length(name))
        pieces, parts = self._pieces.get(name, []), []
        while start < stop:
            end, part, own_end = pieces[bisect.bisect_right(pieces, start, key=lambda piece: piece[0])]
            parts.append(part.read(name, own_end - (end - start), own_end - max(end - stop, 0)))
            start = end
        return joined(name, parts)

    def close(self) -> None:
        for part in self.parts:
            part.run.close()


class MergedRun(Run):
    """Several files as one run. Series are read from the zoom levels of the file that holds the process."""

    def __init__(self, runs: list[Run]) -> None:
        self._merged, self._runs = MergedTables(runs), runs
        super().__init__(self._merged, " + ".join(run.name for run in runs))
        self.paths = [path for run in runs for path in run.paths]
        self._gather_warnings()

    def _gather_warnings(self) -> None:
        self.warnings[:] = [warning for run in self._runs for warning in run.warnings]

    def refresh(self) -> bool:
        changed = super().refresh()
        self._gather_warnings()
        return changed

    def info(self, process: int = -1) -> dict[str, str]:
        hosts = [run.info().get("host", "") for run in self._runs]
        if 0 <= process < len(self._merged.origins):
            return {
                "host": hosts[self._runs.index(self._merged.origins[process][0])],
                **super().info(process),
            }
        return {**self._runs[0].info(), "host": ", ".join(dict.fromkeys(hosts))} if process == -1 else {}

    def processes(self) -> list[Process]:
        known = {(run, process.index): process for run in self._runs for process in run.processes()}
        return [
            dataclasses.replace(known[origin], index=i)
            for i, origin in enumerate(self._merged.origins[:])
            if origin in known
        ]

    def _origin(self, process: int) -> tuple[Run, int]:
        origins = self._merged.origins
        return origins[process] if 0 <= process < len(origins) else (self._runs[0], -1)

    def keys(self, table: str, process: int) -> list[str]:
        run, own = self._origin(process)
        return run.keys(table, own)

    def series(self, table: str, column: str, process: int, key: str | None = None, **how: Any) -> Series:
        run, own = self._origin(process)
        return run.series(table, column, own, key, **how)
