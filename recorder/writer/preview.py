"""A copy of the live file under the name that the user chose, until the finished file takes its place.

The live file itself never has that name. A program that opened the name for writing would truncate it, and
our next commit would land among the program's bytes.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress

from ..journal.spool import claim_of, live_of
from ..storage.file_names import publish
from ..system.files import is_open_for_writing, rename_if_free

_BYTES_PER_SECOND = 8 << 20
_SHARE_OF_AGE = 0.05
"""How far the copy may fall behind, as a share of the run so far."""
_SPARE_DISK = 4
"""Times the copy's size. Renewing it must not be what fills the disk."""


class Preview:
    def __init__(self, output: str) -> None:
        self._output, self._live = output, live_of(output)
        self._draft, self._taken = (os.path.join(claim_of(output), name) for name in ("preview", "taken"))
        self._began = self._due = self._soonest = time.monotonic()
        self._shown: tuple[int, int, int] | None = None
        self._given_up = False

    def renew(self, urgent: bool = False) -> None:
        """Call between commits. It stops for good once anything else has touched the name.

        With `urgent`, a kill is expected, and the copy is kept as fresh as its size allows.
        """
        now = time.monotonic()
        if self._given_up or now < (self._soonest if urgent else self._due):
            return
        try:
            size = os.path.getsize(self._live)
            self._soonest = now + size / _BYTES_PER_SECOND
            self._due = max(now + (now - self._began) * _SHARE_OF_AGE, self._soonest)
            if self._shown and shutil.disk_usage(self._live).free < _SPARE_DISK * size:
                return
            stamp = _stamp(shutil.copyfile(self._live, self._draft))
            if (self._shown is None or self.withdraw()) and rename_if_free(self._draft, self._output):
                self._shown = stamp
            else:
                self._given_up = True
        except OSError:
            pass  # the recording does not depend on its copy
        finally:
            with suppress(OSError):
                os.unlink(self._draft)

    def withdraw(self) -> bool:
        """Remove the copy, if the file with its name still is that copy."""
        try:
            if self._shown is None or not self._is_untouched(self._output):
                return False
            os.rename(self._output, self._taken)
        except FileNotFoundError:
            return False
        # Only now can nobody open it any more, so only this second look is certain.
        if not self._is_untouched(self._taken):
            publish(self._taken, self._output)
            return False
        os.unlink(self._taken)
        self._shown = None
        return True

    def withdraw_from(self, claim: str) -> None:
        """Remove the copy from a folder that was renamed, and now has the claim at the given path."""
        self._output = os.path.join(os.path.dirname(claim), os.path.basename(self._output))
        self._taken = os.path.join(claim, os.path.basename(self._taken))
        self.withdraw()

    def _is_untouched(self, path: str) -> bool:
        return os.path.isfile(path) and not is_open_for_writing(path) and _stamp(path) == self._shown


def _stamp(path: str) -> tuple[int, int, int]:
    status = os.lstat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
