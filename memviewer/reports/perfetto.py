"""A run in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from memviewer.analysis.common.process_groups import process_label
from memviewer.common.errors import MemviewerError
from memviewer.store.core.run import Process, Run, Series

Event = dict[str, Any]

_MOST_POINTS = 50_000
"""Of a series. A longer one is merged, and keeps its highest values."""
_EPOCH_SECONDS = 7_889_238
"""torch.profiler counts time from the last multiple of this, so we do too, and the two line up."""
_STEPS, _PHASES = 1 << 30, (1 << 30) + 1
"""Thread ids that no real thread has."""
_HOST = {"rss": "resident", "heap_bytes": "in use from malloc", "tensor_bytes": "CPU tensors"}
_DEVICE = {"allocated_bytes": "allocated", "reserved_bytes": "reserved", "peak_bytes": "peak of the step"}


def write(run: Run, path: Path) -> None:
    if run.kind == "snapshot":
        raise MemviewerError(
            "a snapshot has no steps or counters; --format torch-snapshot exports its events"
        )
    processes = run.processes()
    began = min((one.began for one in processes if np.isfinite(one.began)), default=0)
    base = int(began // _EPOCH_SECONDS) * _EPOCH_SECONDS
    pids, events = [one.pid for one in processes], []
    for process in processes:
        # Machines and exec() repeat pids.
        pid = process.pid if process.pid and pids.count(process.pid) == 1 else _STEPS + process.index
        for event in _events(run, process):
            events.append(
                {"pid": pid, "tid": 0, **event, "ts": round((event.get("ts", base) - base) * 1e6, 1)}
            )
    document = {"traceEvents": events, "displayTimeUnit": "ms", "baseTimeNanoseconds": base * 10**9}
    path.write_text(json.dumps(document, separators=(",", ":"), allow_nan=False), encoding="utf-8")


def _events(run: Run, process: Process) -> Iterator[Event]:
    """Their `ts` is in seconds since 1970."""

    def series(table: str, column: str, key: str | None = None) -> Series:
        return run.series(table, column, process.index, key, points=_MOST_POINTS)

    yield {"ph": "M", "name": "process_name", "args": {"name": process_label(process)}}
    for thread, name in ((_STEPS, "steps"), (_PHASES, "phases")):
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}}
    for column, name in _HOST.items():
        own = series("steps", column)
        yield from _counter(
            name, "bytes", own if len(own.time) or column != "rss" else series("watch", column)
        )
    for device in run.keys("device_steps", process.index):
        for column, name in _DEVICE.items():
            yield from _counter(f"{device} {name}", "bytes", series("device_steps", column, device))
    for name in run.keys("metrics", process.index):
        yield from _counter(name, "value", series("metrics", "value", name))
    yield from _steps(series("steps", "step"))
    yield from _phases(run, process)


def _counter(name: str, unit: str, series: Series) -> Iterator[Event]:
    known = np.isfinite(series.high) & np.isfinite(series.time)
    for time, value in zip(series.time[known].tolist(), series.high[known].tolist(), strict=True):
        yield {"ph": "C", "name": name, "ts": time, "args": {unit: value}}


def _steps(series: Series) -> Iterator[Event]:
    """When the first one began is not known."""
    numbers, firsts = np.unique(series.step, return_index=True)
    ends = list(zip(numbers[numbers > 0].tolist(), series.time[firsts][numbers > 0].tolist(), strict=True))
    for (before, start), (step, end) in pairwise(ends):
        if end >= start:
            name = f"step {step}" if step == before + 1 else f"steps {before + 1} to {step}"
            # A little short, so that rounding cannot make neighbours overlap.
            length = max(round((end - start) * 1e6) - 1, 0)
            yield {"ph": "X", "name": name, "cat": "step", "tid": _STEPS, "ts": start, "dur": length}


def _phases(run: Run, process: Process) -> Iterator[Event]:
    depth = 0
    for time, name, begins in run.table("phases", process.index)[["time", "name", "begins"]].tolist():
        if (begins or depth) and np.isfinite(time):
            depth += 1 if begins else -1
            yield {
                "ph": "B" if begins else "E",
                "name": run.text(name),
                "cat": "phase",
                "tid": _PHASES,
                "ts": time,
            }
