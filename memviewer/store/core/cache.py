"""Keep what was read lately."""

from __future__ import annotations

import threading
from collections import OrderedDict

from recorder.format.zoom import BLOCK
from recorder.storage.rows import Readable, Rows, joined

_KEPT_BYTES = 32 << 20
_STREAMED_BLOCKS = 4
"""A longer read is part of a pass over a whole table, which would push all else out."""


class BlockCache:
    """Keeps the blocks of rows that were read last. Any thread may call."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[str, int], Rows] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def read(self, source: Readable, name: str, start: int, stop: int | None) -> Rows:
        start, stop, _ = slice(start, stop).indices(source.length(name))
        size = BLOCK * (16 if name == "text_bytes" else 1)
        if not 0 < stop - start <= _STREAMED_BLOCKS * size:
            return source.read(name, start, max(start, stop))
        parts = []
        for first in range(start - start % size, stop, size):
            block = self._block(source, name, first, min(stop - first, size), size)
            parts.append(block[max(start - first, 0) : stop - first])
        return joined(name, parts)

    def _block(self, source: Readable, name: str, first: int, needed: int, size: int) -> Rows:
        with self._lock:
            if (block := self._blocks.get((name, first))) is not None and len(block) >= needed:
                self._blocks.move_to_end((name, first))
                return block
        had = [] if block is None else [block]
        block = joined(name, [*had, source.read(name, first + sum(map(len, had)), first + size)])
        block.flags.writeable = False
        with self._lock:
            if (old := self._blocks.pop((name, first), None)) is not None:
                self._bytes -= old.nbytes
            self._blocks[name, first] = block
            self._bytes += block.nbytes
            while self._bytes > _KEPT_BYTES:
                self._bytes -= self._blocks.popitem(last=False)[1].nbytes
        return block
