"""Copy the source lines that findings may cite, so that a recording explains itself anywhere."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable
from functools import lru_cache
from importlib.util import decode_source
from typing import Any

from ..format import Stack
from ..runtime.interruptions import ignoring
from ..system.descriptors import read_file

_AROUND = 4
_LONGEST_LINE = 400
_LARGEST_FILE = 16 << 20


def source_text(file: str) -> str:
    """Empty if there is none. `linecache` would read it with calls that the program can replace."""
    entry = linecache.cache.get(file, ())  # A notebook's cells are there and nowhere else.
    return "".join(entry[2]) if len(entry) == 4 else _read(file)


@lru_cache(maxsize=64)
def _read(file: str) -> str:
    with ignoring(SyntaxError, ValueError, LookupError):
        # A program that Python read from a pipe, as /dev/stdin, cannot be read again.
        return (
            "" if file.startswith(("<", "/dev/", "/proc/")) else decode_source(read_file(file, _LARGEST_FILE))
        )
    return ""


class SourceLines:
    def __init__(self) -> None:
        self._cited: set[tuple[str, int]] = set()
        self._written: set[tuple[str, int]] = set()

    def write_new(self, stacks: Iterable[Stack], write: Callable[[dict[str, Any]], None]) -> None:
        """Write the lines of these stacks that have not been written yet."""
        cited = {(f.file, f.line) for stack in stacks for f in stack if f.user} - self._cited
        texts = {}
        for file, middle in cited:
            lines = text.removesuffix("\n").split("\n") if (text := source_text(file)) else []
            for line in range(max(middle - _AROUND, 1), min(middle + _AROUND, len(lines)) + 1):
                if (file, line) not in self._written:
                    texts[file, line] = lines[line - 1].rstrip()[:_LONGEST_LINE]
        if texts:
            write({"sources": [{"file": f, "line": n, "text": t} for (f, n), t in texts.items()]})
        self._written.update(texts)
        self._cited |= cited
