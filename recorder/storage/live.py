"""Write the live file, which others may read meanwhile and which survives a kill at any moment.

That holds only for SWMR without filters or a chunk cache, with all datasets made before SWMR starts.
"""

from __future__ import annotations

import io
import os
import time
from zlib import crc32

import h5py
import numpy as np

from ..format import NAME, STORED, VERSION
from . import commits
from .rows import Rows, dtype

_CHUNK_BYTES = 1 << 16
_COPIED_ROWS = 1 << 16


def create(path: str | io.RawIOBase, recording: str, **options: int) -> h5py.File:
    """An empty file that says what it is, and that HDF5 1.10 reads."""
    file = h5py.File(path, "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0, **options)
    file.attrs.update(format=np.bytes_(NAME), version=np.int32(VERSION), recording=np.bytes_(recording))
    return file


def cause(error: Exception) -> str:
    """The system's reason, out of one of HDF5's long messages."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    _, found, rest = str(error).partition("error message = '")
    return rest.partition("'")[0] if found else f"{type(error).__name__}: {error}".partition("\n")[0]


class LiveFile:
    def __init__(self, path: str, recording: str, place: str, before: LiveFile | None = None) -> None:
        """`place` tells the reader of a copy where the recording is. It starts with the rows of `before`."""
        draft = path + ".new"
        # A kill can cut a write short only between two pages, so no small structure may lie across two.
        self._file = create(draft, recording, alignment_threshold=1, alignment_interval=4096)
        self._file.attrs["place"] = np.bytes_(os.fsencode(place))
        self._datasets = {
            name: self._file.create_dataset(
                name, (0,), dtype(name), maxshape=(None,), chunks=(_CHUNK_BYTES // dtype(name).itemsize,)
            )
            for name in STORED
        }
        self._types = {name: dataset.id.get_type() for name, dataset in self._datasets.items()}
        self._commit = commits.Commit(
            0, time.time_ns(), 0, 0, dict.fromkeys(STORED, 0), dict.fromkeys(STORED, 0)
        )
        # Kept open: closing it writes, and if that fails HDF5 crashes in the next flush.
        self._names = self._file.create_dataset(commits.NAMES, data=np.array(list(STORED), "S"))
        self._commits = self._file.create_dataset(commits.DATASET, data=[self._commit.packed()] * 2).id
        self._file.flush()  # a full disk shows here, before SWMR is half started
        self._file.swmr_mode = True
        self._file.flush()
        self._descriptor = self._file.id.get_vfd_handle()
        if before is not None:
            self._take_over(before)
        os.rename(draft, path)

    def _take_over(self, before: LiveFile) -> None:
        # Readers go over to the file with the later commit.
        self._commit = self._commit._replace(number=before._commit.number)
        for name in STORED:
            for start in range(0, before.length(name), _COPIED_ROWS):
                self.commit({name: before.read(name, start, start + _COPIED_ROWS)})

    def close(self) -> None:
        """Only for a file that another has taken over from: HDF5 crashes when closing on a full disk."""
        self._file.close()

    def commit(self, new: dict[str, Rows], *, last: bool = False) -> None:
        """Append rows, all or none."""
        lengths, checksums = dict(self._commit.lengths), dict(self._commit.checksums)
        for name, rows in new.items():
            dataset = self._datasets[name].id
            dataset.set_extent((lengths[name] + len(rows),))
            space = dataset.get_space()
            space.select_hyperslab((lengths[name],), (len(rows),))
            dataset.write(h5py.h5s.create_simple((len(rows),)), space, rows, self._types[name])
            lengths[name] += len(rows)
            checksums[name] = crc32(rows.view("u1").data, checksums[name])
        self._file.flush()
        size = os.fstat(self._descriptor).st_size
        self._commit = commits.Commit(self._commit.number + 1, time.time_ns(), size, last, lengths, checksums)
        row, space = self._commit.packed(), self._commits.get_space()
        space.select_hyperslab((self._commit.number % 2, 0), (1, len(row)))
        self._commits.write(h5py.h5s.create_simple(row.shape), space, row)
        self._commits.flush()

    def length(self, name: str) -> int:
        return self._commit.lengths[name]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        rows: Rows = self._datasets[name][start:stop]
        return rows
