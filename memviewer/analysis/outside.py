"""What can be said of processes that had no recorder inside them."""

from __future__ import annotations

from typing import NamedTuple

from memviewer.store.core.run import Process, Run

_MOST_LISTED = 8
_POINTS = 1000


class ProcessGrowth(NamedTuple):
    process: Process
    first: int
    last: int
    """Bytes."""
    seconds: float


class DeviceChanges(NamedTuple):
    device: str
    """By NVML's index, as `gpu:0`."""
    free_bytes: int | None
    total_bytes: int | None
    """At the last reading. None is unknown."""
    changes: list[ProcessGrowth]
    """Empty where the driver gives no memory by process."""


def outside_changes(run: Run) -> list[ProcessGrowth]:
    """The change in each process's private memory. It is no verdict: a buffer that fills looks the same."""
    return _changes(run, _watched(run), "watch", "private_bytes")


def outside_devices(run: Run) -> list[DeviceChanges]:
    """The GPUs that those processes use. A process's bytes include its context and its allocator's cache."""
    users: dict[str, list[Process]] = {}
    for process in _watched(run):
        for device in run.keys("gpu_watch", process.index):
            users.setdefault(device, []).append(process)
    return [
        DeviceChanges(
            device,
            _latest(run, processes, device, "free_bytes"),
            _latest(run, processes, device, "total_bytes"),
            _changes(run, processes, "gpu_watch", "process_bytes", device),
        )
        for device, processes in sorted(users.items())
    ]


def _watched(run: Run) -> list[Process]:
    """The processes with no recorder inside. They have no `start`, which only a recorder knows."""
    return [process for process in run.processes() if not process.start]


def _changes(
    run: Run, processes: list[Process], table: str, column: str, device: str | None = None
) -> list[ProcessGrowth]:
    """Largest growth first."""
    changes = []
    for process in processes:
        sizes = run.series(table, column, process.index, device, points=_POINTS)
        if len(sizes.time):
            seconds = float(sizes.time[-1] - sizes.time[0])
            changes.append(ProcessGrowth(process, int(sizes.low[0]), int(sizes.high[-1]), seconds))
    return sorted(changes, key=lambda change: change.first - change.last)[:_MOST_LISTED]


def _latest(run: Run, processes: list[Process], device: str, column: str) -> int | None:
    readings = (run.series("gpu_watch", column, one.index, device, points=_POINTS) for one in processes)
    lasts = [(series.time[-1], int(series.low[-1])) for series in readings if len(series.time)]
    return max(lasts)[1] if lasts else None
