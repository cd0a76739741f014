"""The user's source files on this machine, with the strings and comments that a recording leaves out."""

from __future__ import annotations

import os
import stat
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path

from recorder.format.masking import masked
from recorder.format.timeline import LONGEST_SOURCE_LINE

_LARGEST_FILE = 1 << 20


def real_line(file: str, line: int, modified: int) -> str | None:
    """Return a line of a file that was last changed at `modified`. None if it is not that file any more."""
    try:
        status = os.stat(file)
        if (
            status.st_mtime_ns != modified
            or not stat.S_ISREG(status.st_mode)
            or status.st_size > _LARGEST_FILE
        ):
            return None
        lines = _lines(file, modified)
    except (OSError, ValueError, SyntaxError, LookupError):
        return None
    return masked(lines[line - 1].rstrip()[:LONGEST_SOURCE_LINE]) if 1 <= line <= len(lines) else None


@lru_cache(maxsize=64)
def _lines(file: str, modified: int) -> list[str]:
    return decode_source(Path(file).read_bytes()).split("\n")
