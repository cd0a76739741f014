"""Copy the source lines that findings may cite, so that a recording explains itself anywhere."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from importlib.util import decode_source
from typing import Any, NamedTuple

from ..format import Stack
from ..format.source_text import without_literals
from ..format.timeline import LONGEST_SOURCE_LINE
from ..runtime.interruptions import ignoring
from ..runtime.unpatched import os
from ..system.descriptors import read_file

_AROUND = 4
_LARGEST_FILE = 1 << 20
"""A larger one would keep the program waiting for seconds while its strings are found."""
_MOST_KEYS = 1000
_KEY_IN_A_PATH = re.compile(r"\['([^'\\]+)'\]")


class _Source(NamedTuple):
    text: str = ""
    modified: int | None = None
    """Of a file on disk, in nanoseconds."""


def source_text(file: str) -> str:
    """Empty if there is none."""
    return _source(file).text


def _source(file: str) -> _Source:
    """`linecache` would read a file with calls that the program can replace."""
    if (on_disk := _read(file)).text:
        return on_disk
    entry = linecache.cache.get(file, ())  # A notebook's cells are there and nowhere else.
    return _Source("".join(entry[2]) if len(entry) == 4 else "")


@lru_cache(maxsize=64)
def _read(file: str) -> _Source:
    # A program that Python read from a pipe, as /dev/stdin, cannot be read again.
    if not file.startswith(("<", "/dev/", "/proc/")):
        with ignoring(SyntaxError, ValueError, LookupError, OSError):
            status = os.stat(file)
            if status.st_size <= _LARGEST_FILE:
                return _Source(decode_source(read_file(file, _LARGEST_FILE)), status.st_mtime_ns)
    return _Source()


_storable_lines = lru_cache(maxsize=64)(without_literals)


class SourceLines:
    def __init__(self) -> None:
        self._cited: set[tuple[str, int]] = set()
        self._written: dict[tuple[str, int], str] = {}
        self._keys: set[str] = set()
        """Those that the recording holds in the paths of holders, and that its lines may therefore show."""

    def write_new(
        self, stacks: Iterable[Stack], write: Callable[[dict[str, Any]], None], paths: Iterable[str] = ()
    ) -> None:
        """Write the lines of these stacks that are new, and again those that use a key of these paths."""
        cited = {(f.file, f.line) for stack in stacks for f in stack if f.user} - self._cited
        keys = {key for path in paths for key in _KEY_IN_A_PATH.findall(path)} - self._keys
        if keys and len(self._keys) < _MOST_KEYS:
            self._keys |= keys
            cited |= self._cited
        rows = [row for file in {file for file, _ in cited} for row in self._changed_rows(file, cited)]
        if rows:
            write({"sources": rows})
        self._written.update(((row["file"], row["line"]), row["text"]) for row in rows)
        self._cited |= cited

    def _changed_rows(self, file: str, cited: set[tuple[str, int]]) -> list[dict[str, Any]]:
        source = _source(file)
        if not source.text:
            return []
        used = (key for key in self._keys if f'["{key}"' in source.text or f"['{key}'" in source.text)
        lines = _storable_lines(source.text, frozenset(used))
        middles = [line for its_file, line in cited if its_file == file]
        near = {middle + offset for middle in middles for offset in range(-_AROUND, _AROUND + 1)}
        texts = {n: lines[n - 1][:LONGEST_SOURCE_LINE] for n in sorted(near) if 1 <= n <= len(lines)}
        return [
            {"file": file, "line": number, "text": text, "modified": source.modified}
            for number, text in texts.items()
            if self._written.get((file, number)) != text
        ]
