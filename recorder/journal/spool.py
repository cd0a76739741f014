"""The folders of a recording that is under way, or that was cut short.

The *claim* is `run.h5.journal/`. It says that the name `run.h5` is taken, and by whom, and it holds the
live file. The *spool* holds the journals and the writer's lock. They are one folder, unless the output is on
a network filesystem.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..system.files import lock, unlock
from ..system.lifetimes import is_running

SCRATCH_PREFIX = "memviewer-spool-"
OWNER = "owner"
OUTPUT = "output"
"""In the spool: the path of the recording."""
CHOSEN = "chosen"
"""In the claim: the user chose the name, so a file may show there before the run has ended."""
DROPPED = "dropped-"
"""In the spool, followed by a pid: that process dropped rows. It is empty, since the disk may be full."""
WRITER_LOCK = "writer"
"""Locked for as long as the writer lives."""
DOOR = "door"
"""Locked while a client joins. The writer removes it when it takes no more."""
CLIENT = "client-"
"""A file of orders to the writer, one JSON object a line, named `client-PID-BORN-NANOSECONDS`."""
DONE = ".done"


class Owner(NamedTuple):
    recording: str
    """A random name, which the file carries too."""
    host: str
    launch: str
    """The same in all ranks of one launch."""
    scratch: str
    """The spool, where that is not the claim."""


def claim_of(output: str) -> str:
    return output + ".journal"


def live_of(output: str) -> str:
    """The live file's path. It has no suffix, so the program's search for `**/*.h5` does not find it."""
    return os.path.join(claim_of(output), "live")


def read_owner(output: str) -> Owner | None:
    try:
        with open(os.path.join(claim_of(output), OWNER)) as file:
            owner = Owner(*map(str, json.loads(file.read(65536))))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    # The spool is removed in the end, so a claim must not be able to point at just any folder.
    ours = owner.scratch == "" or os.path.basename(owner.scratch) == SCRATCH_PREFIX + owner.recording
    return owner if ours and "\0" not in owner.scratch else None


def spool_of(output: str, owner: Owner) -> str:
    return owner.scratch or claim_of(output)


def remove(output: str, owner: Owner) -> None:
    """Remove the spool and the claim, unless another recording has the name by now."""
    if owner.scratch:
        shutil.rmtree(owner.scratch, ignore_errors=True)
    if read_owner(output) == owner:
        gone = f"{claim_of(output)}.{owner.recording}"
        with suppress(OSError):
            os.rename(claim_of(output), gone)  # first, so that a process that is still running adds nothing
            shutil.rmtree(gone, ignore_errors=True)


def writer_is_alive(spool: str) -> bool:
    try:
        with open(os.path.join(spool, WRITER_LOCK), "rb") as file:
            return not lock(file.fileno(), shared=True)
    except OSError:
        return False


def is_being_written(output: str, recording: str | None, silence: float = 20.0) -> bool:
    """Whether a writer has the claim, for the given recording or for any.

    A writer touches its claim every few seconds. To another machine or user that is its only sign of life.
    """
    if owner := read_owner(output):
        if recording not in (None, owner.recording):
            return False
        if (alive := writer_is_alive(spool_of(output, owner))) or owner.host == socket.gethostname():
            return alive
    try:
        unseen = owner is not None or not os.access(claim_of(output), os.X_OK)
        return unseen and time.time() - os.stat(claim_of(output)).st_mtime < silence
    except OSError:
        return False


def clients(spool: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(spool) if name.startswith(CLIENT))
    except OSError:
        return []


def is_active(client: str) -> bool:
    """Whether a client lives and has not said that it is done."""
    numbers = client.split("-")[1:]
    return len(numbers) == 3 and all(map(str.isdecimal, numbers)) and is_running(*map(int, numbers[:2]))


@contextmanager
def door(spool: str, seconds: float = 5.0) -> Iterator[bool]:
    """Lock the recording against joining and closing. Yields whether it still accepts clients."""
    path = os.path.join(spool, DOOR)
    try:
        descriptor = os.open(path, os.O_RDWR)
    except OSError:
        yield False
        return
    try:
        deadline = time.monotonic() + seconds  # whoever holds it may have been stopped
        while not lock(descriptor) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield os.path.exists(path)
    finally:
        unlock(descriptor)
        os.close(descriptor)


def dropped_rows(spool: str) -> list[int]:
    """The pids of the processes that have dropped rows."""
    pids = (name.removeprefix(DROPPED) for name in os.listdir(spool) if name.startswith(DROPPED))
    return [int(pid) for pid in pids if pid.isdecimal()]


def first_to_warn(spool: str, *, dropped: bool = True) -> bool:
    """One warning for a recording, however many of its processes meet the trouble.

    With `dropped`, it also leaves word that the caller's journal lacks rows. Of a spool that is gone,
    the writer alone speaks.
    """
    if dropped:
        with suppress(OSError):
            os.close(os.open(os.path.join(spool, f"{DROPPED}{os.getpid()}"), os.O_CREAT, 0o600))
    try:
        os.close(os.open(os.path.join(spool, "warned"), os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        return not isinstance(error, FileExistsError | FileNotFoundError)
    return True
