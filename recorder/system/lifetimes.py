"""Whether a process still runs, and how it ended."""

from __future__ import annotations

import os
import struct
import sys
from contextlib import suppress

from .descriptors import read_file

_LINUX = sys.platform == "linux"
_STATE, _THREADS, _START, _EXIT_STATUS = 0, 17, 19, 49  # among the fields of /proc/PID/stat after the name
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # Linux 6.15


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name; none when the process is gone."""
    return read_file(f"/proc/{pid}/stat", 4096).rpartition(b")")[2].split()


def birth(pid: int) -> int:
    """A number that tells a process from a later one with the same pid; 0 when unknown."""
    fields = stat_fields(pid)
    return int(fields[_START]) if fields else 0


def is_running(pid: int, born: int) -> bool:
    if _LINUX:
        fields = stat_fields(pid)
        # A process whose first thread has ended shows as a zombie while the others go on.
        ended = not fields or (fields[_STATE] in b"ZX" and int(fields[_THREADS]) <= 1)
        return not ended and born in (0, int(fields[_START]))
    if os.name != "posix" or pid <= 0:
        return False
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


class Lifetime:
    """Follows a process that need not be our child, to learn when and how it ends."""

    def __init__(self, pid: int, born: int) -> None:
        self.pid, self.born = pid, born
        self._pidfd: int | None = None
        if _LINUX and self.running():
            with suppress(OSError, AttributeError):
                self._pidfd = os.pidfd_open(pid)

    def running(self) -> bool:
        return is_running(self.pid, self.born)

    def returncode(self) -> int | None:
        """The ended process's return code, as in `subprocess`, or None if the kernel no longer has it."""
        fields = stat_fields(self.pid)
        ours = len(fields) > _EXIT_STATUS and int(fields[_START]) == self.born
        # To others the kernel shows a zombie's status as 0, which would pass for a clean exit.
        if ours and fields[_STATE] == b"Z" and int(fields[_EXIT_STATUS]):
            return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
        if self._pidfd is not None:
            import fcntl

            info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
            with suppress(OSError):
                fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, info)
                mask, status = struct.unpack("Q52xi", info)
                if mask & _PIDFD_INFO_EXIT:
                    return os.waitstatus_to_exitcode(status)
        with suppress(OSError):
            if ours and fields[_STATE] == b"Z" and os.geteuid() in (0, os.stat(f"/proc/{self.pid}").st_uid):
                return 0
        return None

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
