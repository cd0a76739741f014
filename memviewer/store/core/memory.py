"""Tables held in memory."""

from __future__ import annotations

import threading

from recorder.storage.rows import Batch, Rows, dtype, joined, unknown_rows

__all__ = ["MemoryTables", "dtype", "unknown_rows"]


class MemoryTables(Batch):
    """`Tables` that an importer or a test fills."""

    live = False

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    def length(self, name: str) -> int:
        return len(self.read(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        with self._lock:
            self.settle()
            parts = self.parts[name] = [joined(name, self.parts.get(name, []))]
        return parts[0][start:stop]

    def refresh(self) -> bool:
        return False

    def close(self) -> None:
        pass
