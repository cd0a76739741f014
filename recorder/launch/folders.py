"""Make the spool and the claim of a recording, which `journal.spool` describes. Standard library only."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ..journal import spool as spools
from ..journal.spool import Owner, claim_of
from ..system.files import is_on_network, lock


class Held(NamedTuple):
    """The open descriptors of a claim."""

    folder: int
    """By this the claim is found again after it was moved."""
    locks: list[int]

    def close(self) -> None:
        for descriptor in (self.folder, *self.locks):
            os.close(descriptor)


def make_scratch(folder: str, recording: str, seen_by: int) -> str:
    """Make a spool for an output in `folder` that process `seen_by` can reach. Empty if there is no place."""
    places = ["/tmp", "/var/tmp", "/dev/shm"]
    with suppress(OSError):
        # A job may empty its own temporary folder, so that comes first only for the bulk of journals.
        places.insert(0 if is_on_network(folder) else 2, tempfile.gettempdir())
    places = [place for place in places if _is_shared(place, seen_by) and not is_on_network(place)]
    # On the output's own filesystem, a journal can have a name in both folders.
    device = os.stat(folder).st_dev
    for place in sorted(places, key=lambda place: os.stat(place).st_dev != device):
        with suppress(OSError):
            os.mkdir(scratch := os.path.join(place, f".{spools.SCRATCH_PREFIX}{recording}"), 0o700)
            return scratch
    return ""


def _is_shared(place: str, pid: int) -> bool:
    try:
        return os.path.samefile(place, place if pid == os.getpid() else f"/proc/{pid}/root{place}")
    except OSError:
        return False


def fill_spool(spool: str, owner: Owner, output: str) -> int:
    """Put in a new spool what clients and the writer expect, and return the writer's lock."""
    _describe(spool, owner)
    spools.write_output(spool, output)
    os.close(os.open(os.path.join(spool, spools.DOOR), os.O_CREAT, 0o600))
    return _locked(spool)


def draft_claim(output: str, owner: Owner) -> str:
    """Build a claim under another name, so that it appears whole and only one of a race gets it."""
    draft = os.path.join(os.path.dirname(output), f".{owner.recording}.journal")
    os.mkdir(draft, 0o700)
    try:
        _describe(draft, owner)
        os.mkdir(os.path.join(draft, _mark(owner)))
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    return draft


def take_claim(draft: str, output: str, owner: Owner) -> Held:
    """Give a draft the claim's name, or remove it. Raises OSError if another has the name."""
    holds_journals = bool(owner.scratch) and not is_on_network(draft)
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        held = Held(os.open(draft, os.O_RDONLY), [])
        undo.callback(held.close)
        if holds_journals:
            held.locks.append(_locked(draft))
        os.rename(draft, claim_of(output))
        undo.pop_all()
    if owner.scratch:
        link = os.path.join(owner.scratch, spools.CLAIM_LINK)
        with suppress(OSError):
            os.unlink(link)
        if holds_journals:
            # By way of a folder with the recording's name, so that it never leads into another's claim.
            with suppress(OSError):
                os.symlink(os.path.join(claim_of(output), _mark(owner), os.pardir), link)
    return held


def _mark(owner: Owner) -> str:
    return f"of-{owner.recording}"


def _describe(folder: str, owner: Owner) -> None:
    # A program may refuse to run in a git tree that has untracked files.
    with open(os.path.join(folder, ".gitignore"), "w") as file:
        file.write("*\n")
    with open(os.path.join(folder, spools.OWNER), "w") as file:
        json.dump(owner, file)


def _locked(folder: str) -> int:
    descriptor = os.open(os.path.join(folder, spools.WRITER_LOCK), os.O_CREAT | os.O_RDWR, 0o600)
    lock(descriptor)
    return descriptor
