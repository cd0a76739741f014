"""The folders of a recording that is under way, or that was cut short.

The *claim* is `run.h5.journal/`. It says that the name `run.h5` is taken, and by whom, and it holds the
live file. The *spool* is a temporary folder through which the processes reach the writer. It is apart because
the program may remove the folder of its outputs. They are one folder where no temporary one can be made, and
in older recordings.

Journals lie in both, since a temporary folder may vanish with a job that is killed. On a network filesystem,
which may stall, they lie in the spool alone.
"""

from __future__ import annotations

import json
import os
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from ..system.files import lock, unlock
from ..system.lifetimes import is_running

SCRATCH_PREFIX = "memviewer-spool-"
OWNER = "owner"
"""In both folders."""
OUTPUT = "output"
"""In the spool: the path under which the recording can be opened now."""
CLAIM_LINK = "claim"
"""In the spool: leads to the claim, if that takes journals."""
DROPPED = "dropped-"
"""In the spool, followed by a pid: that process dropped rows. It is empty, since the disk may be full."""
WRITER_LOCK = "writer"
"""Locked for as long as the writer lives. A claim has one too if it takes journals."""
DOOR = "door"
"""Locked while a client joins. The writer removes it when it takes no more."""
CLIENT = "client-"
"""A file of orders to the writer, one JSON object a line, named `client-PID-BORN-NANOSECONDS`."""
DONE = ".done"
SILENCE_SECONDS = 120.0
"""How long a live writer may seem not to touch its claim. NFS clients cache a folder's time for a minute."""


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
    return owner_of(claim_of(output))


def owner_of(folder: str) -> Owner | None:
    """Return the owner of a claim or a spool."""
    try:
        with open(os.path.join(folder, OWNER)) as file:
            owner = Owner(*map(str, json.loads(file.read(65536))))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    # The spool is removed in the end, so a claim must not be able to point at just any folder.
    name = os.path.basename(owner.scratch).removeprefix(".")
    ours = owner.scratch == "" or name == SCRATCH_PREFIX + owner.recording
    return owner if ours and "\0" not in owner.scratch else None


def read_output(spool: str) -> str | None:
    with suppress(OSError), open(os.path.join(spool, OUTPUT), "rb") as file:
        return output_in(file)
    return None


def output_in(file: BinaryIO) -> str | None:
    """Return the latest of the names in an open `OUTPUT`. Each ends with a zero byte."""
    names = file.read(1 << 20).split(b"\0")[:-1]
    return os.fsdecode(names[-1]) if names else None


def write_output(spool: str, output: str) -> None:
    """Append, so that a client that has the file open can read it after the spool is gone."""
    with open(os.path.join(spool, OUTPUT), "ab") as file:
        file.write(os.fsencode(output) + b"\0")


def spool_of(output: str, owner: Owner) -> str:
    return owner.scratch or claim_of(output)


def journal_folders(output: str, owner: Owner) -> list[str]:
    """Return the folders with journals of a recording that can be read from here, the spool first."""
    folders = filter(None, (owner.scratch, claim_of(output)))
    return [folder for folder in folders if os.path.exists(os.path.join(folder, WRITER_LOCK))]


def remove(output: str, owner: Owner, finished: str | None = None) -> None:
    """Remove the spool and the claim, unless another recording has the name by now.

    Clients that are waiting are told the name of the `finished` file.
    """
    if finished:
        with suppress(OSError):
            write_output(spool_of(output, owner), finished)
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


def is_being_written(output: str, recording: str | None, silence: float = SILENCE_SECONDS) -> bool:
    """Whether a writer has the claim, for the given recording or for any.

    A writer touches its claim every few seconds. That is its only sign of life to another machine or user,
    and to a job that has a temporary folder of its own.
    """
    if owner := read_owner(output):
        if recording not in (None, owner.recording):
            return False
        folders = journal_folders(output, owner)
        if any(map(writer_is_alive, folders)):
            return True
        if folders and owner.host == socket.gethostname():
            return False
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


def names_in(folders: Iterable[str]) -> set[str]:
    """Return the names of the files in those of the folders that exist."""
    names: set[str] = set()
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError):
            names.update(os.listdir(folder))
    return names


def dropped_rows(folders: Iterable[str]) -> list[int]:
    """The pids of the processes that have dropped rows."""
    pids = (name.removeprefix(DROPPED) for name in names_in(folders) if name.startswith(DROPPED))
    return [int(pid) for pid in pids if pid.isdecimal()]


def first_to_warn(spool: str, *, dropped: bool = True) -> bool:
    """One warning for a recording, however many of its processes meet the trouble.

    With `dropped`, it also leaves word that the caller's journal lacks rows. Of a spool that is gone,
    the writer alone speaks.
    """
    for folder in (spool, os.path.join(spool, CLAIM_LINK)) if dropped else ():
        with suppress(OSError):
            os.close(os.open(os.path.join(folder, f"{DROPPED}{os.getpid()}"), os.O_CREAT, 0o600))
    try:
        os.close(os.open(os.path.join(spool, "warned"), os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        return not isinstance(error, FileExistsError | FileNotFoundError)
    return True
