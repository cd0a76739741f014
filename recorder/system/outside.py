"""The memory and CPU use of another process, and the limits that it runs under."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import psutil

from .cgroups import group_folders, read_text
from .lifetimes import stat_fields

_LINUX = sys.platform == "linux"
_USER_TIME, _SYSTEM_TIME, _THREADS = 11, 12, 17


def _numbers(path: str) -> dict[str, int]:
    """A file of `name number` lines."""
    lines = map(str.split, read_text(path).splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def usage(pid: int) -> dict[str, float]:
    """Columns of `watch` that are cheap to read; none when the process is gone."""
    if not _LINUX:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            seconds = sum(process.cpu_times()[:2])
            return {
                "rss": process.memory_info().rss,
                "cpu_seconds": seconds,
                "threads": process.num_threads(),
            }
        return {}
    fields, pages = stat_fields(pid), read_text(f"/proc/{pid}/statm").split()
    if not fields or not pages or pages[0] == "0":
        return {}
    row = {
        "rss": int(pages[1]) * os.sysconf("SC_PAGE_SIZE"),
        "cpu_seconds": (int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME])) / os.sysconf("SC_CLK_TCK"),
        "threads": int(fields[_THREADS]),
    }
    if waits := read_text(f"/proc/{pid}/schedstat").split():
        row["wait_seconds"] = int(waits[1]) / 1e9
    return row


def private_usage(pid: int) -> dict[str, float]:
    """Columns of `watch` for which the kernel walks the page tables: milliseconds per GiB."""
    sizes = _numbers(f"/proc/{pid}/smaps_rollup")
    if "Private_Dirty" not in sizes:
        return {}
    private = sizes["Private_Clean"] + sizes["Private_Dirty"]
    return {"private_bytes": private * 1024, "swap_bytes": sizes.get("Swap", 0) * 1024}


def children(pid: int) -> list[int]:
    with suppress(OSError, psutil.Error):
        if os.path.exists(f"/proc/{pid}/task/{pid}/children"):
            threads = os.listdir(f"/proc/{pid}/task")
            return [
                int(child) for t in threads for child in read_text(f"/proc/{pid}/task/{t}/children").split()
            ]
        return [child.pid for child in psutil.Process(pid).children()]
    return []


def parent_and_name(pid: int) -> tuple[int | None, str]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.ppid(), process.name()
    return None, ""


class MemoryGroup(NamedTuple):
    """The memory cgroup of a process, and those above it."""

    folders: tuple[str, ...]
    unified: bool

    @classmethod
    def of(cls, pid: int, root: str = "") -> MemoryGroup:
        return cls(*group_folders(pid, "memory", root))

    def room(self) -> dict[str, float]:
        """The columns `available_bytes` and `limit_bytes`."""
        machine = psutil.virtual_memory()
        available, limit = machine.available, machine.total
        # Above `memory.high` a process is not killed, but it is slowed almost to a stop.
        limit_files, used_file, prefix = (
            (("memory.max", "memory.high"), "memory.current", "")
            if self.unified
            else (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
        )
        for folder, limit_file in product(self.folders, limit_files):
            with suppress(ValueError):
                if (most := int(read_text(f"{folder}/{limit_file}"))) < machine.total:
                    sizes = _numbers(f"{folder}/memory.stat")
                    # The kernel drops cached files before it kills.
                    cached = sizes.get(f"{prefix}inactive_file", 0) + sizes.get(f"{prefix}active_file", 0)
                    left = max(most - int(read_text(f"{folder}/{used_file}")) + cached, 0)
                    available, limit = min(available, left), min(limit, most)
        return {"available_bytes": available, "limit_bytes": limit}

    def oom_kills(self) -> int:
        """How many processes of the group the kernel has killed for want of memory."""
        name = "memory.events" if self.unified else "memory.oom_control"
        return _numbers(f"{self.folders[0]}/{name}").get("oom_kill", 0) if self.folders else 0
