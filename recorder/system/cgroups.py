"""The control groups of a process. Needs only the standard library."""

from __future__ import annotations

import math

from ..runtime.interruptions import ignoring
from .descriptors import exists, read_file


def read_text(path: str) -> str:
    """A file of the kernel's; empty where there is none."""
    return read_file(path).decode("utf-8", "surrogateescape")


def group_folders(pid: int, controller: str, root: str = "") -> tuple[tuple[str, ...], bool]:
    """The folders of a process's group and of those above it, and whether they are of cgroup version 2."""
    entries = [line.split(":", 2) for line in read_text(f"{root}/proc/{pid}/cgroup").split("\n") if line]
    paths = {kind: path for _, kinds, path in entries for kind in kinds.split(",")}
    unified = controller not in paths
    top = f"{root}/sys/fs/cgroup" if unified else f"{root}/sys/fs/cgroup/{controller}"
    parts = [part for part in paths.get("" if unified else controller, "").split("/") if part]
    # A container may see its own group at the top, under a path that is the host's.
    folders = ("/".join([top, *parts[:depth]]) for depth in range(len(parts), -1, -1))
    return tuple(filter(exists, folders)), unified


def cpu_quota(pid: int, root: str = "") -> float:
    """How many cores' worth of time the process may use; infinite with no limit."""
    folders, unified = group_folders(pid, "cpu", root)
    names = ("cpu.max",) if unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    least = math.inf
    for folder in folders:
        with ignoring(ValueError):  # the files are absent, or say `max`
            quota, period = map(int, " ".join(read_text(f"{folder}/{name}") for name in names).split())
            if quota > 0 and period > 0:
                least = min(least, quota / period)
    return least
