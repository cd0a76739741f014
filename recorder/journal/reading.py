"""Follow the segments of one journal as they grow."""

from __future__ import annotations

import os
from contextlib import suppress
from zlib import crc32

from .framing import FRAME, LARGEST_RECORD, TAG, SegmentHeader
from .spool import names_in

_READ_BYTES = 4 << 20


def segments_in(folders: list[str]) -> dict[tuple[int, int], list[int]]:
    """The numbers of the segments of each journal, oldest first."""
    found: dict[tuple[int, int], list[int]] = {}
    for segment in sorted(filter(None, map(SegmentHeader.named, names_in(folders)))):
        found.setdefault((segment.opened, segment.pid), []).append(segment.number)
    return found


def split(data: bytes) -> tuple[list[bytes], int]:
    """The bodies of the whole records at the start of `data`, and where they end."""
    bodies, start, unpack = [], 0, FRAME.unpack_from
    while start + FRAME.size <= len(data):
        length, complement, checksum = unpack(data, start)
        body = data[start + FRAME.size : start + FRAME.size + length]
        if length < TAG.size or length != ~complement or len(body) < length or crc32(body) != checksum:
            break
        bodies.append(body)
        start += FRAME.size + length
    return bodies, start


class Tail:
    """A reader's position in one journal."""

    def __init__(self, folders: list[str], segment: SegmentHeader) -> None:
        self._folders, self.segment, self.offset = folders, segment, 0
        self.behind = False
        """Whether the last call stopped before the end of what there is."""
        self.left_over = b""
        """What follows the last whole record: a write in flight, or damage."""
        self.lost = False
        """Whether something was passed over that could not be read."""
        self.modified = 0.0

    def read(self, numbers: list[int], until: int | None = None) -> list[bytes]:
        """The next records, a few MiB at most. `numbers` are the segments that were there before the call."""
        bodies = self._read_on(until)
        later = [number for number in numbers if number > self.segment.number]
        if later and not self.behind:
            self.lost |= bool(self.left_over) or not self.exists or later[0] > self.segment.number + 1
            self.segment, self.offset, self.behind = self.segment._replace(number=later[0]), 0, True
        return bodies

    @property
    def exists(self) -> bool:
        """Whether the segment that it has got to is still there."""
        return self._path() is not None

    def _path(self) -> str | None:
        paths = (os.path.join(folder, self.segment.name) for folder in self._folders)
        return next(filter(os.path.exists, paths), None)

    def _read_on(self, until: int | None) -> list[bytes]:
        data, size = b"", 0
        with suppress(OSError), open(self._path() or "", "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            size, self.modified = min(status.st_size, until or status.st_size), status.st_mtime
            if size > self.offset:
                file.seek(self.offset)
                data = file.read(min(size - self.offset, _READ_BYTES))
                whole = FRAME.size + FRAME.unpack_from(data)[0] if len(data) >= FRAME.size else 0
                if len(data) < whole <= min(size - self.offset, FRAME.size + LARGEST_RECORD):
                    data += file.read(whole - len(data))
        bodies, end = split(data)
        self.behind = bool(bodies) and self.offset + len(data) < size
        self.offset, self.left_over = self.offset + end, data[end:]
        return bodies

    @property
    def damaged(self) -> bool:
        """Whether what is left over is more than a record that a kill cut short."""
        if len(self.left_over) < FRAME.size:
            return False
        length, complement, _ = FRAME.unpack_from(self.left_over)
        return bool(length != ~complement or FRAME.size + length <= len(self.left_over))
