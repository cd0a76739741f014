"""Rebuild a recording whose writer has died, from its committed rows and its journals."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from ..format.masking import masked
from ..format.storage import LOST_ROWS
from ..format.timeline import Ending
from ..journal import spool as spools
from ..system.lifetimes import is_running
from .file_names import is_recording, publish
from .journal_reader import JournalReader, Member
from .repack import repack
from .rows import Batch, Overlay, Readable, Rows, joined, text_tables, unknown_rows
from .safe_hdf5 import BadFile
from .table_reader import StoredFile
from .zooming import Zoomer

_TOGETHER_SECONDS = 5.0
_STILL_RECORDED = f"is still being recorded, or was by another job within {spools.SILENCE_SECONDS:.0f} s"


class Remains:
    """The rows that a dead writer committed, extended in memory with those from the journals."""

    def __init__(self, stored: StoredFile | None) -> None:
        self._stored = stored
        self._added: dict[str, list[Rows]] = {}

    def add(self, new: dict[str, Rows]) -> None:
        for name, rows in new.items():
            self._added.setdefault(name, []).append(rows)

    def length(self, name: str) -> int:
        return (self._stored.length(name) if self._stored else 0) + sum(map(len, self._added.get(name, ())))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        start, stop, _ = slice(start, stop).indices(self.length(name))
        parts, before = [unknown_rows(name, 0)], 0
        if self._stored:
            parts, before = [self._stored.read(name, start, stop)], self._stored.length(name)
        if stop > before:
            self._added[name] = [joined(name, self._added[name])]
            parts.append(self._added[name][0][max(start - before, 0) : stop - before])
        return joined(name, parts)


def without_journals(stored: StoredFile, output: str) -> Remains:
    """An unfinished file on its own. Nothing says how long the program went on after it."""
    remains, batch = Remains(stored), Batch(stored)
    ends = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(written_at(stored)))
    reason = f"the file was not finished, and ends at {ends}; the rest is {rest_of(stored, output)}"
    batch.add("gaps", [{"process": -1, "probe": LOST_ROWS, "reason": reason}])
    remains.add(batch.take())
    return remains


def written_at(stored: StoredFile) -> float:
    """Return the Unix time of the last rows of an unfinished file."""
    return max(stored.commit.nanoseconds / 1e9, 0.0) if stored.commit else 0.0


def rest_of(stored: StoredFile, output: str) -> str:
    """Return in words where the rows lie that an unfinished file lacks."""
    owner = spools.read_owner(output)
    if owner and owner.recording == stored.recording and owner.scratch:
        return f"in {owner.host}:{owner.scratch}, if the job's temporary folder is still there"
    return f"in {stored.place}" if stored.place else "with the file that this one was copied from"


class Replay(Remains):
    def __init__(self, stored: StoredFile | None, folders: list[str]) -> None:
        """`stored` is None when the writer died before it had made the file."""
        super().__init__(stored)
        self._spool = spool = folders[0]
        self._journals, self._zoomer = JournalReader(folders, stored), Zoomer(stored)
        self.live = True
        """Whether the program is still running."""
        self._writer_seen = written_at(stored) if stored else 0.0
        with suppress(OSError):
            self._writer_seen = self._writer_seen or os.stat(os.path.join(spool, spools.WRITER_LOCK)).st_mtime
        self.refresh()

    def refresh(self) -> bool:
        if not self.live:
            return False
        journals, clients = self._journals, spools.clients(self._spool)
        self._drain()
        stopped = [member for member in journals.present.values() if not _runs(member)]
        self._drain()
        for order in journals.read_orders(clients):
            with suppress(LookupError, TypeError, AttributeError):
                journals.obey(order)
        for member in stopped:
            self._bury(member)
        self.live = journals.goes_on(clients)
        self.add(new := self._zoomer.extended(journals.batch.take()))
        return bool(new) or not self.live

    def _drain(self) -> None:
        with suppress(OSError):
            while self._journals.read_journals():
                pass

    def _bury(self, member: Member) -> None:
        self._journals.dismiss(member)
        if not member.tail or member.said_ending:
            return
        journals, last = self._journals, member.tail.modified
        if member.replaced:
            journals.end_by_exec(member, time=last)
        elif last < self._writer_seen + _TOGETHER_SECONDS and member.number not in journals.incomplete:
            detail = "together with the writer process"
            journals.end(member, None, time=last, how=Ending.KILLED, detail=detail)
        else:
            journals.end(member, None, time=last)


def _runs(member: Member) -> bool:
    return member.tail is not None and not member.replaced and is_running(member.pid, member.born)


def journals_of(output: str, stored: StoredFile | None) -> list[str]:
    """The folders with the journals of a recording that is not finished, as far as we can read them."""
    owner = spools.read_owner(output)
    if owner is None or (stored and stored.recording != owner.recording):
        return []
    return spools.journal_folders(output, owner)


def is_unfinished(output: str) -> bool:
    """Whether the name stands for a recording that is in its claim, whatever file has the name meanwhile."""
    owner = spools.read_owner(output)
    return owner is not None and (is_recording(output, owner.recording) or not is_recording(output))


def open_stored(output: str) -> StoredFile | None:
    """The file that has the most of a recording. None when its writer died before it had made one."""
    if is_unfinished(output):
        try:
            return StoredFile(spools.live_of(output))
        except (OSError, BadFile):
            if os.path.exists(spools.live_of(output)):
                raise
        if not is_recording(output) and journals_of(output, None):
            return None
    return StoredFile(output)


def recover(output: str, progress: Callable[[float], None] = lambda fraction: None) -> str | None:
    """Make a recording whose writer died a finished file, and return its name. None when it was one."""
    owner, stored, finished = spools.read_owner(output), open_stored(output), None
    try:
        recording = stored.recording if stored else owner.recording if owner else ""
        if spools.is_being_written(output, recording):
            raise BadFile(_STILL_RECORDED)
        # Without the journals the claim stays, so that their machine can still add them.
        has_journals = bool(journals_of(output, stored))
        folder = spools.claim_of(output) if has_journals else os.path.dirname(output)
        draft = os.path.join(folder, f".recovered-{os.urandom(8).hex()}")
        if unfinished := stored is None or stored.commit is not None:
            repack(_masked(_remains(stored, output)), draft, recording, progress)
    finally:
        if stored:
            stored.close()
    if unfinished and is_recording(output, recording):
        os.replace(draft, finished := output)
    elif unfinished:
        finished = publish(draft, output)
    if owner and has_journals:
        spools.remove(output, owner, finished)
    return finished


def _masked(tables: Readable) -> Overlay:
    """With the credentials masked that an older version stored. Texts keep their numbers."""
    data, ends = tables.read("text_bytes").tobytes(), [0, *tables.read("texts")["end"].tolist()]
    texts = [masked(data[a:b].decode("utf-8", "replace")).encode() for a, b in itertools.pairwise(ends)]
    return Overlay(tables, text_tables(texts))


def _remains(stored: StoredFile | None, output: str) -> Readable:
    folders = journals_of(output, stored)
    if stored:
        stored.refresh()
        stored.verify(math.inf)
        if stored.commit and stored.commit.last:
            return stored
        if not folders:
            return without_journals(stored, output)
    if not folders:
        raise BadFile("has neither rows nor journals on this machine")
    if (replay := Replay(stored, folders)).live:
        raise BadFile("is still being recorded")
    return replay
