"""The journal of the calling process."""

from __future__ import annotations

import errno
import struct
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from ..format import CODES, TABLES, Stack
from ..runtime.frames import describe_failure
from ..runtime.interruptions import ignoring, reraise_if_interruption
from ..runtime.turns import Turn
from ..runtime.unpatched import os, time
from ..system.descriptors import KeptFile, exists
from ..system.memory import own_birth
from . import framing
from .spool import CLAIM_LINK, first_to_warn

SEGMENT_BYTES = 4 << 20
BACKLOG_BYTES = 256 << 20
"""The most that a process leaves on disk for a writer that is dead or stalled."""
RETRY_SECONDS = 2.0
_MOST_QUEUED = 100_000


class Journal:
    """Safe to call from any thread, and from a signal handler or finalizer that interrupts a call.

    No call waits for another: it queues its record, and the one that is writing writes that too. Nothing
    here raises but the program's own interruptions. Rows that cannot be written are dropped, with one
    warning and a row of `gaps`.
    """

    def __init__(self, spool: str, warn: Callable[[str], None]) -> None:
        self._spool, self._warn = spool, warn
        self._turn = Turn()
        self._queue: deque[bytes] = deque()
        self._segment = framing.SegmentHeader(time.time_ns(), os.getpid(), -1)
        header = {"version": framing.VERSION, "born": own_birth()}
        self._preamble = [framing.record(framing.HEADER, header)]
        self._tags = count(framing.FIRST_LAYOUT + 1)
        self._file: KeptFile | None = None
        self._path = ""
        self._is_exposed = False
        """Whether the open segment lies in the claim alone, and so goes if the program removes that."""
        self._full_at = 0
        self._backlog: list[tuple[str, int]] = []
        self._writable = self._closed = self._warned = False
        self._retry_at = 0.0
        self._gap: dict[str, Any] | None = None
        self._packs: dict[Callable[..., None], Callable[..., bytes]] = {}
        self._take_back: Callable[[], tuple[int, int]] | None = None
        self._next_segment()

    def write(self, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """Append rows of several tables, all or none."""
        try:
            stacks: dict[Stack, int] = {}
            plain = {name: _plain_rows(name, rows, stacks) for name, rows in tables.items()}
            record = framing.record(framing.ROWS, {"tables": plain, "stacks": list(stacks)})
        except Exception as error:
            reraise_if_interruption(error)
            self._complain(f"rows of {', '.join(tables)} could not be recorded ({describe_failure(error)})")
        else:
            self._append(record)

    def packer(self, table: str, columns: Sequence[str], **fixed: Any) -> Callable[..., None]:
        """A fast way to append rows: call it with one number for each of `columns`."""
        framed, append = framing.framed, self._append
        try:
            layout = _layout(table, columns, fixed)
            pack = struct.Struct("<I" + layout["codes"]).pack
            tag = next(self._tags)
            record = framing.record(framing.LAYOUT, {**layout, "tag": tag})
            self._preamble.append(record)
            append(record)
        except Exception as error:
            reraise_if_interruption(error)
            self._complain(f"rows of {table} could not be recorded ({describe_failure(error)})")
            return lambda *values: None

        def append_row(*values: Any) -> None:
            try:
                body = pack(tag, *values)
            except (struct.error, OverflowError, TypeError) as error:
                reraise_if_interruption(error)
                self.write({table: [{**fixed, **dict(zip(columns, values, strict=False))}]})
            else:
                append(framed(body))

        self._packs[append_row] = partial(pack, tag)
        return append_row

    def template(self, packer: Callable[..., None], *values: Any) -> bytes:
        """The record that a packer would append."""
        return framing.framed(self._packs[packer](*values))

    def lend(self, start: Callable[[tuple[int, ...]], None], stop: Callable[[], tuple[int, int]]) -> None:
        """Let native code append to the open segment until we next do. See `steps.fast_path`."""

        def hand_over() -> None:
            self._reclaim()
            if self._writable and (file := self._file) is not None:
                self._take_back = stop
                start((file.descriptor, file.mark, file.size, self._full_at))

        self._turn.take(hand_over)

    def _reclaim(self) -> None:
        if self._take_back is not None and (file := self._file) is not None:
            mark, size = self._take_back()
            # If `start` was interrupted, these are from an earlier time.
            file.size = max(file.size, size if mark == file.mark else 0)
            self._take_back = None

    def bulk(
        self,
        table: str,
        columns: Sequence[str],
        data: bytes,
        stacks: Sequence[Stack] = (),
        texts: Sequence[str] = (),
        **fixed: Any,
    ) -> None:
        """Append rows packed little-endian and unpadded. Stacks and texts are places in the two lists."""
        try:
            layout = {**_layout(table, columns, fixed), "stacks": list(stacks), "texts": list(texts)}
            record = framing.record(framing.BULK, layout, b"\0" + data)
        except Exception as error:
            reraise_if_interruption(error)
            self._complain(f"rows of {table} could not be recorded ({describe_failure(error)})")
        else:
            self._append(record)

    def forget(self) -> None:
        """In a forked child: let go of the parent's file, and write nothing from now on."""
        self._closed, self._writable = True, False
        self._reclaim()
        if self._file is not None:
            self._file.close()

    def close(self) -> None:
        """Close without taking the lock. At worst, two threads write the same bytes to the same place."""
        try:
            self._retry_at = 0.0
            if self._gap and not self._writable:
                self._next_segment()
            self._flush()
            if self._is_exposed and not self._closed:
                self._copy_to_spool()  # The next command of a script may remove the claim.
        finally:
            self.forget()

    def rescue(self) -> None:
        """Call now and then. If the open segment was removed with the claim, it goes on in the spool."""
        if self._is_exposed and not self._closed and not exists(self._path):
            self._turn.take(self._copy_to_spool)

    def _copy_to_spool(self) -> None:
        self._reclaim()
        original, path = self._file, self._spool + os.sep + self._segment.name
        with ignoring(OSError):
            if original is not None:
                content, copy = original.read(), KeptFile(path + ".new")
                _publish(copy, path, content)
                self._file, self._path, self._is_exposed = copy, path, False
                original.close()

    def _append(self, record: bytes) -> None:
        queue = self._queue
        if len(queue) < _MOST_QUEUED:
            queue.append(record)
        elif self._writable:
            self._pause("a signal handler has interrupted the recorder for too long")
        while queue and self._turn.take(self._flush):
            pass

    def _flush(self) -> None:
        queue = self._queue
        self._reclaim()
        while queue:
            record, file = queue[0], self._file
            if file is None or not self._writable or file.size > self._full_at:
                if time.monotonic() < self._retry_at or not self._next_segment():
                    queue.clear()
                continue
            end = file.size + len(record)
            try:
                file.write(record)
            except OSError as error:
                reraise_if_interruption(error)
                if error.errno == errno.EBADF:
                    self._writable = False
                else:
                    self._pause(error.strerror or "")
                continue
            # No call from here on, so an interruption leaves the record either queued or counted.
            if queue and queue[0] is record:
                file.size = end
                del queue[0]

    def _next_segment(self) -> bool:
        """Go on in a new segment, unless too many wait for the writer."""
        if self._closed:
            return False
        self._writable, size = False, self._file.size if self._file else 0
        self._backlog = [(path, size) for path, size in self._backlog if exists(path)]
        if sum(size for _, size in self._backlog) + size >= BACKLOG_BYTES:
            self._pause("the writer process has stopped or cannot keep up")
            return False
        try:
            self._open_segment(size)
        except OSError as error:
            reraise_if_interruption(error)
            self._pause(error.strerror or "")
        return self._writable

    def _open_segment(self, last_size: int) -> None:
        if self._is_exposed and not exists(self._path):
            self._copy_to_spool()
        segment = self._segment._replace(number=self._segment.number + 1)
        claim = self._spool + os.sep + CLAIM_LINK
        folder = claim if exists(claim) else self._spool
        path, in_spool = (each + os.sep + segment.name for each in (folder, self._spool))
        gap = [framing.record(framing.ROWS, {"tables": {"gaps": [self._gap]}})] if self._gap else []
        start = b"".join(self._preamble + gap)
        if self._file is not None:
            self._file.close()
        file, full_at = KeptFile(path + ".new"), len(start) + SEGMENT_BYTES
        try:
            _publish(file, path, start)
        finally:
            # Also after an interruption: a segment that the writer can see must not be made again.
            if file.size:
                self._backlog += [(self._path, last_size)]
                self._file, self._segment, self._full_at = file, segment, full_at
                self._path, self._is_exposed = path, path != in_spool
                self._writable, self._gap = True, None
        if self._is_exposed:
            with ignoring(OSError):  # The spool may be on another filesystem.
                os.link(path, in_spool)
                self._path, self._is_exposed = in_spool, False

    def _pause(self, reason: str) -> None:
        self._writable, self._retry_at = False, time.monotonic() + RETRY_SECONDS
        self._gap = self._gap or {"time": time.time(), "probe": "journal", "reason": reason}
        self._complain(f"recording is paused and the program goes on: {reason} ({self._spool})")

    def _complain(self, message: str) -> None:
        if not self._warned and not self._closed:
            self._warned = True
            with ignoring(Exception):
                if first_to_warn(self._spool):
                    self._warn(message)


def _publish(file: KeptFile, path: str, start: bytes) -> None:
    """Write the start of a segment, and then give it its name. A file that fails is closed, with size 0."""
    try:
        file.write(start)
        file.size = len(start)
        # Only now may the writer see it, and so take the segment before it as complete.
        os.rename(path + ".new", path)
    except BaseException:
        if not exists(path):
            file.close()
            file.size = 0
        raise


def _layout(table: str, columns: Sequence[str], fixed: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {column.name: column.kind for column in TABLES[table].columns}
    codes = "".join(CODES[kinds[name]] for name in columns)
    return {"table": table, "columns": list(columns), "codes": codes, "fixed": fixed}


def _plain_rows(table: str, rows: Sequence[Mapping[str, Any]], stacks: dict[Stack, int]) -> list[Any]:
    """Rows for JSON, with each stack replaced by its place in `stacks`."""
    plain = [dict(row) for row in rows]
    for name in [column.name for column in TABLES[table].columns if column.kind == "stack"]:
        for row in plain:
            if row.get(name) is not None:
                row[name] = stacks.setdefault(tuple(row[name]), len(stacks))
    return plain
