"""The tables of a recording on disk: live, finished or cut short."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from memviewer.common.errors import MemviewerError
from memviewer.common.units import format_seconds
from memviewer.store.core.cache import BlockCache
from memviewer.store.core.tables import Progress, Rows
from recorder.journal.spool import is_being_written, live_of, read_output, read_owner, writer_is_alive
from recorder.storage import replay
from recorder.storage.file_names import is_recording
from recorder.storage.live import cause
from recorder.storage.replay import Remains, Replay, is_unfinished, journals_of, open_stored, without_journals
from recorder.storage.safe_hdf5 import BadFile
from recorder.storage.table_reader import StoredFile, is_hdf5

_VERIFIED_BYTES = 32 << 20
"""In a file that was cut short, larger tables are checked by `recover` alone, so that opening stays quick."""
_CREATION_SECONDS = 60.0


@contextmanager
def explained(path: str) -> Iterator[None]:
    """Turn trouble with a file into one line for the user."""
    try:
        yield
    except BadFile as error:
        raise MemviewerError(f"{path} {error}") from None
    except OSError as error:
        raise MemviewerError(f"cannot read {path}: {error.strerror or error}") from None


class RecordingTables:
    def __init__(self, path: str, progress: Progress) -> None:
        self._name, self._path = path, os.path.realpath(path)
        self._lock, self._cache = threading.RLock(), BlockCache()
        self._remains: Remains | None = None
        self.warnings: list[str] = []
        self.live = True
        deadline = time.monotonic() + _CREATION_SECONDS
        while _is_starting(self._path) and time.monotonic() < deadline:
            progress(None, "Waiting for the recording to begin")
            time.sleep(0.05)
        with explained(path):
            self._file = open_stored(self._path)
        owner = read_owner(self._path)
        self.identity = self._file.recording if self._file else owner.recording if owner else ""
        self._spool = owner.scratch if owner and owner.recording == self.identity else ""
        try:
            self.refresh()
        except BaseException:
            self.close()
            raise

    def length(self, name: str) -> int:
        with self._lock, explained(self._name):
            return self._source().length(name)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        with self._lock, explained(self._name):
            return self._cache.read(self._source(), name, start, stop)

    def _source(self) -> Remains | StoredFile:
        source = self._remains or self._file
        assert source
        return source

    def refresh(self) -> bool:
        with self._lock, explained(self._name):
            if not self.live:
                return False
            if isinstance(self._remains, Replay):
                changed, self.live = self._remains.refresh(), self._remains.live
                if not self.live and not journals_of(self._path, self._file):
                    self.warnings[:] = [
                        f"{self._name} was recovered meanwhile; open it again for its last rows."
                    ]
                return changed
            file = self._file
            if file and file.commit:
                written = self._is_written()  # first, so that no commit is missed
                changed = file.refresh()
                if written and not file.commit.last:
                    return self._follow(file) or changed
                if not self._take_newer(file, self._path):
                    file.verify(_VERIFIED_BYTES)
                self.warnings.clear()
            self.live = False
            if not self._file or (self._file.commit and not self._file.commit.last):
                self._take_remains()
            return True

    def _is_written(self) -> bool:
        """The spool still tells when the program has removed the claim."""
        return is_being_written(self._path, self.identity) or bool(
            self._spool and writer_is_alive(self._spool)
        )

    def _follow(self, file: StoredFile) -> bool:
        """Go over to the file that has the latest rows, and say whether that was another."""
        if self._spool or os.path.exists(live_of(self._path)):
            output = (self._spool and read_output(self._spool)) or self._path
            return self._take_newer(file, live_of(output))
        # Another user cannot enter the claim, and follows the copies that appear under the name.
        is_newer = self._take_newer(file, self._path)
        self.warnings[:] = [self._staleness(self._file or file)]
        return is_newer

    def _staleness(self, file: StoredFile) -> str:
        age = format_seconds(max(time.time() - replay.written_at(file), 0.0))
        rest = replay.rest_of(file, self._path)
        return f"{self._name} has the rows of an unfinished recording up to {age} ago. The rest is {rest}."

    def _take_newer(self, old: StoredFile, path: str) -> bool:
        """Go over to the file at `path`, if it has more of this recording. Row numbers stay."""
        with suppress(OSError, BadFile):
            if not os.path.samestat(os.stat(path), old.status) and is_recording(path, old.recording):
                new = StoredFile(path)
                later = not new.commit or not old.commit or new.commit.number > old.commit.number
                if later and new.recording == old.recording:
                    self._file = new
                (old if self._file is new else new).close()
        return self._file is not old

    def _take_remains(self) -> None:
        if folders := journals_of(self._path, self._file):
            self._remains = replayed = Replay(self._file, folders)
            self.live = replayed.live
            advice = "" if self.live else " `memviewer recover` makes it a plain finished file."
            self.warnings.append(
                f"The writing of {self._name} was cut short; the rest was read from its journals.{advice}"
            )
        elif self._file:
            self._remains = without_journals(self._file, self._path)
            self.warnings.append(self._staleness(self._file))

    def close(self) -> None:
        with self._lock:
            self.live = False
            if self._file:
                self._file.close()


def _is_starting(path: str) -> bool:
    return is_being_written(path, None) and not os.path.exists(live_of(path)) and not is_recording(path)


def recover(path: str, progress: Progress = lambda fraction, text: None) -> str | None:
    """Make a recording that was cut short a finished file, and return its path. None when it was one."""
    real = os.path.realpath(path)
    if not is_unfinished(real):
        with explained(path):
            if not is_hdf5(real):
                raise BadFile("is not a memviewer recording")
    try:
        return replay.recover(real, lambda fraction: progress(fraction, "Recovering"))
    except BadFile as error:
        raise MemviewerError(f"{path} {error}") from None
    except (OSError, RuntimeError) as error:
        raise MemviewerError(f"cannot write {path} ({cause(error)}); it is as it was") from None
