"""Read the tables of a recording, live or finished, trusting nothing in it."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import h5py

from ..format import NAME, STORED, VERSION
from . import commits
from .file_names import SIGNATURE
from .rows import Rows, conformed, dtype, unknown_rows
from .safe_hdf5 import BadFile, open_file, safe_attribute, safe_dataset, safe_rows

_NUMBERS = (h5py.h5t.INTEGER, h5py.h5t.FLOAT)

# HDF5 shares a file among all who open it in a process, and returns wrong rows without an error when a
# live dataset is refreshed while it is open twice. So a live dataset is open only inside this lock.
_LOCK = threading.RLock()


class ForeignFile(BadFile):
    pass


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with _LOCK:
            yield
    except (OSError, RuntimeError, ValueError, TypeError, KeyError, OverflowError, zlib.error) as error:
        detail = str(error.args[-1] if error.args else error).partition("\n")[0]
        raise BadFile("is truncated" if "truncated file" in detail else f"is damaged: {detail}") from None


def is_hdf5(path: str) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadFile("is not an ordinary file")
    with open(path, "rb") as file:
        if not (start := file.read(len(SIGNATURE))):
            raise BadFile("is empty")
    return SIGNATURE.startswith(start)


class StoredFile:
    """The tables of one HDF5 file. Any thread may call."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            start = file.read(12)
        self._swmr = len(start) == 12 and start[8] == 3 and bool(start[11] & 4)
        self._finished: dict[str, h5py.Dataset | None] = {}
        self._lengths: dict[str, int] = {}
        self.commit: commits.Commit | None = None
        """None in a finished file."""
        with _reading():
            self._file = open_file(path, live=self._swmr)
            try:
                self._identify()
            except BaseException:
                self.close()
                raise

    def _identify(self) -> None:
        if safe_attribute(self._file, "format") != NAME.encode():
            raise ForeignFile("is an HDF5 file, but not a memviewer recording")
        if (version := int(safe_attribute(self._file, "version"))) > VERSION:
            raise BadFile(
                f"has format version {version}, and this memviewer reads up to {VERSION}: upgrade it"
            )
        self.recording = bytes(safe_attribute(self._file, "recording") or b"").decode("ascii", "replace")
        self.place = bytes(safe_attribute(self._file, "place") or b"").decode("utf-8", "replace")
        """In a live file or a copy of one: the recording, as `host:path`."""
        self.status = os.fstat(self._file.id.get_vfd_handle())
        if (names := self._dataset(commits.NAMES)) is not None:
            self._names = [name.decode("ascii", "replace") for name in self._whole(names, "S", 1).tolist()]
            self.refresh()

    def _dataset(self, name: str) -> h5py.Dataset | None:
        return safe_dataset(self._file, name, live=self._swmr)

    def _whole(self, dataset: h5py.Dataset | None, kind: str, dimensions: int) -> Rows:
        if (
            dataset is None
            or (dataset.dtype.kind, dataset.ndim) != (kind, dimensions)
            or dataset.chunks
            or dataset.nbytes > 1 << 20
        ):
            raise BadFile("is damaged: it does not say which rows are committed")
        rows: Rows = dataset[()]
        return rows

    def _table(self, name: str) -> h5py.Dataset | None:
        if name in self._finished:
            return self._finished[name]
        if (dataset := self._dataset(name)) is not None:
            kind = dataset.id.get_type()
            plain = kind.get_class() == h5py.h5t.COMPOUND and dataset.ndim == 1
            if not plain or any(kind.get_member_class(i) not in _NUMBERS for i in range(kind.get_nmembers())):
                raise BadFile(f"is damaged: {name} is not a table of numbers")
        if not self._swmr:
            self._finished[name] = dataset
        return dataset

    def refresh(self) -> bool:
        """In a live file: move on to the latest commit, and say whether there was one."""
        with _reading():
            latest = commits.Commit.latest(self._whole(self._dataset(commits.DATASET), "i", 2), self._names)
            if latest is None and self.commit is None:
                raise BadFile("is damaged: it does not say which rows are committed")
            if latest is None or (self.commit and latest.number <= self.commit.number):
                return False
            # A reader of a live file is given zeros for what lies past its end.
            if os.fstat(self._file.id.get_vfd_handle()).st_size < latest.file_bytes:
                raise BadFile("is truncated")
            self.commit = latest
            return True

    def length(self, name: str) -> int:
        if self.commit:
            return max(self.commit.lengths.get(name, 0), 0)
        if name not in self._lengths:
            with _reading():
                dataset = self._table(name)
                self._lengths[name] = 0 if dataset is None else len(dataset)
        return self._lengths[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        return conformed(name, self._stored(name, *slice(start, stop).indices(self.length(name))[:2]))

    def _stored(self, name: str, start: int, stop: int) -> Rows:
        if start >= stop:
            return unknown_rows(name, 0)
        with _reading():
            dataset = self._table(name)
            try:
                if dataset is None or len(dataset) < stop:
                    raise BadFile(f"is damaged: rows of {name} are missing")
                return safe_rows(dataset, start, stop)
            finally:
                del dataset

    def verify(self, largest: float) -> None:
        """Check the tables of a live file that have at most `largest` bytes. A finished one checks itself."""
        for name, expected in self.commit.checksums.items() if self.commit else ():
            if name in STORED and (length := self.length(name)) * dtype(name).itemsize <= largest:
                checksum = 0
                for start in range(0, length, 1 << 16):
                    checksum = zlib.crc32(
                        self._stored(name, start, min(start + (1 << 16), length)).data, checksum
                    )
                if checksum != expected:
                    raise BadFile(f"is damaged: the checksum of {name} is wrong")

    def close(self) -> None:
        with _LOCK:
            self._finished.clear()
            self._file.close()
