"""The memory and CPU use of another process, and the machine and limits that it runs under."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from ..format import UNKNOWN
from .cgroups import group_folders, memory_room, read_numbers, read_text


def usage(pid: int) -> dict[str, float]:
    """Columns of `watch` that are cheap to read; none when the process is gone."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            memory, seconds = process.memory_info(), sum(process.cpu_times()[:2])
            row = {"rss": memory.rss, "cpu_seconds": seconds, "threads": process.num_threads()}
    except psutil.Error:
        return {}
    if waits := read_text(f"/proc/{pid}/schedstat").split():  # psutil has no time spent waiting for a core
        row["wait_seconds"] = int(waits[1]) / 1e9
    return row if memory.vms else {}


def private_usage(pid: int) -> dict[str, float]:
    """Columns of `watch` for which the kernel walks the page tables: milliseconds per GiB."""
    with suppress(psutil.Error):
        if (memory := psutil.Process(pid).memory_full_info()).vms:
            return {"private_bytes": memory.uss, "swap_bytes": getattr(memory, "swap", UNKNOWN)}
    return {}


def descendants(pids: Iterable[int]) -> list[int]:
    """Give ancestors first: each search reads the whole table of processes."""
    found: list[int] = []
    for pid in pids:
        with suppress(psutil.Error):
            found += [] if pid in found else [one.pid for one in psutil.Process(pid).children(recursive=True)]
    return found


def parent_and_name(pid: int) -> tuple[int | None, str]:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.ppid(), process.name()
    return None, ""


def lacks_bf16() -> bool:
    """Whether the processor has none of the instructions with which oneDNN computes in bfloat16."""
    flags = set(read_text("/proc/cpuinfo").partition("\n\n")[0].split())
    return bool(flags) and flags.isdisjoint(("avx512bw", "avx_ne_convert", "bf16"))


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
        available, limit = memory_room(self.folders, self.unified, machine.available, machine.total)
        return {"available_bytes": available, "limit_bytes": limit}

    def oom_kills(self) -> int:
        """How many processes of the group the kernel has killed for want of memory."""
        name = "memory.events" if self.unified else "memory.oom_control"
        return read_numbers(f"{self.folders[0]}/{name}").get("oom_kill", 0) if self.folders else 0
