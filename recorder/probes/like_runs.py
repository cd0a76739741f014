"""How many runs of the same script the same user has on this machine, as with one run for each seed."""

from __future__ import annotations

from itertools import pairwise

from ..runtime.interruptions import ignoring
from ..runtime.unpatched import os, time
from ..system.descriptors import read_file
from .base import Host, Probe

_FIRST_SECONDS, _WIDENING = 2.0, 4


class LikeRuns(Probe):
    name = "like runs"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._began, self._wait, self._most = time.time(), _FIRST_SECONDS, 1

    def on_tick(self, now: float) -> None:
        if now - self._began >= self._wait and not self.host.forked:
            self._wait *= _WIDENING
            if (count := _count()) > self._most:
                self._most = count
                self.host.write("info", {"key": "like_runs", "value": str(count)})


def _script(pid: str) -> bytes:
    """The script's file name, or the module after `-m`. Empty for any other program."""
    words = read_file(f"/proc/{pid}/cmdline").split(b"\0")
    if b"python" in words[0]:
        for before, word in pairwise(words[:3]):
            if before == b"-m" or word.endswith(b".py"):
                return word.rpartition(b"/")[2]
    return b""


def _count() -> int:
    """Workers that a run has forked have its command line too, and are left out."""
    parents: dict[str, str] = {}
    if own := _script("self"):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with ignoring(OSError, IndexError):
                if os.stat(f"/proc/{pid}").st_uid == os.getuid() and _script(pid) == own:
                    parents[pid] = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1].decode()
    return sum(parent not in parents for parent in parents.values())
