"""Give files their names without replacing bytes that are not ours. Standard library only."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ..journal.spool import claim_of
from ..system.files import rename_if_free

DEFAULTS = ("run.h5", "snapshot.h5")
"""The user did not choose these names, so the program may have its own use for them."""

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FORMAT_ATTRIBUTE = re.compile(rb"format\0.{8,40}memviewer", re.DOTALL)
_HEADER_BYTES = 1 << 14


def is_recording(path: str, recording: str = "") -> bool:
    """Whether a file is the given recording, or any. Needs no HDF5: the root's attributes come first."""
    header = b""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            header = file.read(_HEADER_BYTES)
    ours = header.startswith(SIGNATURE) and _FORMAT_ATTRIBUTE.search(header) is not None
    return ours and recording.encode(errors="replace") in header


def alternatives(output: str) -> Iterator[str]:
    """`run-2.h5`, `run-3.h5`, ...: where a recording goes when its name is in use."""
    stem, suffix = os.path.splitext(output)
    return (f"{stem}-{number}{suffix}" for number in range(2, 10_000))


def aside(output: str) -> str:
    """The first free one of `run.1.h5`, `run.2.h5`, ...: where an earlier file goes."""
    stem, suffix = os.path.splitext(output)
    names = (f"{stem}.{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name) and not os.path.lexists(claim_of(name)))


def move_aside(output: str) -> str:
    while not rename_if_free(output, moved := aside(output)):
        pass
    return moved


def publish(draft: str, output: str) -> str:
    """Name a finished recording `output` or, if a file has that name, the first free alternative."""
    unclaimed = (name for name in alternatives(output) if not os.path.lexists(claim_of(name)))
    for name in itertools.chain([output], unclaimed):
        if rename_if_free(draft, name):
            return name
    raise FileExistsError(f"{output} and the names beside it are all in use")


def gave_way(wanted: str, output: str) -> str:
    """The message that tells the user why the recording has another name."""
    return f"{wanted} is not memviewer's file and stays as it is; the recording goes to {output}"
