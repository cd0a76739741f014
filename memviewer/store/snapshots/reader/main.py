"""Reads the file on standard input. Writes lines of JSON, and after the last one the columns' bytes."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
from typing import Any

from . import Refusal
from .containers import load
from .flatten import flatten

# Allowances: a fixed part, and a part per byte read. Real snapshots need about 6 bytes a byte.
_MEMORY, _MEMORY_PER_BYTE = 512 << 20, 40
_SECONDS, _BYTES_PER_SECOND = 2, 2 << 20


def _allow(bytes_read: int) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        for kind, most in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, _SECONDS + bytes_read // _BYTES_PER_SECOND),
            (resource.RLIMIT_AS, _MEMORY + bytes_read * _MEMORY_PER_BYTE),
        ):
            resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def _say(**message: Any) -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    gc.disable()  # it would walk the millions of new dicts again and again
    file, shown = sys.stdin.buffer, 0.0
    size = max(os.fstat(file.fileno()).st_size, 1)

    def advance(fraction: float) -> None:
        nonlocal shown
        if fraction >= shown + 0.01:
            shown = fraction
            _say(progress=fraction)

    def on_read(count: int) -> None:
        _allow(count)
        advance(0.6 * file.tell() / size)

    try:
        snapshot = load(file, on_read)
        flat = flatten(snapshot, lambda fraction: advance(0.6 + 0.4 * fraction))
    except Refusal as refusal:
        _say(error=str(refusal))
    except MemoryError:
        _say(error="is damaged, or needs more memory to read than there is")
    except Exception as error:  # a damaged pickle can raise anything
        _say(error=f"is damaged: {error!s:.100}")
    else:
        _say(facts=flat.facts, texts=list(flat.texts), columns={k: len(v) for k, v in flat.columns.items()})
        for column in flat.columns.values():
            sys.stdout.buffer.write(column)
        sys.stdout.buffer.flush()
    os._exit(0)
