"""The plain facts of a run that stand beside its findings: peaks, gaps, and whether it can be judged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from memviewer.analysis import endings
from memviewer.analysis.allocator import DeviceTotals, devices
from memviewer.analysis.common.finding import Kind
from memviewer.analysis.common.process_groups import leads
from memviewer.analysis.growth.history import histories
from memviewer.analysis.growth.thresholds import FEWEST_SAMPLES, FEWEST_SECONDS, FEWEST_STEPS
from memviewer.analysis.peak import tensor_peak
from memviewer.common.units import counted
from memviewer.store.core.run import Process, Run
from recorder.format.storage import LOST_ROWS
from recorder.format.timeline import Ending

_LEAST_REACH = 0.1


class Peak(NamedTuple):
    device: str
    measure: str
    """`allocated` or `reserved` on a GPU; `resident` or `tensors` on the CPU."""
    bytes: int
    process: int
    """The one with the highest peak. Processes are not added up, since they may share memory."""
    exact: bool
    """False for a lower bound."""


class Gap(NamedTuple):
    process: int
    step: int
    probe: str
    reason: str


def peaks(run: Run, totals: Sequence[DeviceTotals] | None = None) -> list[Peak]:
    """`totals` are those of `allocator.devices`, for a caller that has them already."""
    found = [
        Peak(one.name, measure, size, one.process, one.peak_exact)
        for one in (devices(run) if totals is None else totals)
        for measure, size in (("allocated", one.peak_allocated_bytes), ("reserved", one.peak_reserved_bytes))
        if size is not None
    ]
    for process in run.processes():
        resident = [run.series(table, "rss", process.index, points=64).high for table in ("steps", "watch")]
        if len(values := np.concatenate(resident)):
            found.append(Peak("cpu", "resident", int(values.max()), process.index, exact=False))
        if (size := tensor_peak(run, process.index)) is not None:
            found.append(Peak("cpu", "tensors", size, process.index, exact=False))
    highest: dict[tuple[str, str], Peak] = {}
    for peak in found:
        key = peak.device, peak.measure
        highest[key] = max(highest.get(key, peak), peak, key=lambda peak: peak.bytes)
    return list(highest.values())


def gaps(run: Run) -> list[Gap]:
    """Each cause once, where it first showed."""
    first: dict[tuple[int, int], Gap] = {}
    for row in run.table("gaps"):
        if (cause := (int(row["probe"]), int(row["reason"]))) not in first:
            first[cause] = Gap(int(row["process"]), max(int(row["step"]), 0), *map(run.text, cause))
    return list(first.values())


def lost_rows(run: Run) -> Gap | None:
    """Where the recording first lost rows of every kind: its end, or a part in the middle."""
    return next((gap for gap in gaps(run) if gap.probe == LOST_ROWS), None)


def died_of_memory(run: Run) -> list[Process]:
    """The processes that memory ended. A helper that took no step does not count if the program succeeded."""
    processes = run.processes()
    blamed = {i for f in endings.findings(run) if f.kind == Kind.OOM for i in (f.process, *f.similar)}
    dead = [process for process in processes if process.ended == Ending.OOM or process.index in blamed]
    failed = dead and any(_failed(run, process) for process in processes if leads(process))
    return [process for process in dead if failed or leads(process) or process.steps]


def _failed(run: Run, process: Process) -> bool:
    codes = run.table("endings", process.index)["code"]
    return process.ended not in (Ending.EXIT, Ending.RUNNING) or bool((codes > 0).any())


def memory_ending(dead: Sequence[Process]) -> str:
    """In words, for the processes of `died_of_memory`. That a kill was for memory is inferred."""
    certain = any(process.ended == Ending.OOM for process in dead)
    return "ran out of memory" if certain else "appears to have run out of memory"


def loop_steps(run: Run) -> int:
    """Of the training loop. DataLoader workers count batches, of which there may be more."""
    return max((process.steps for process in loops(run)), default=0)


def loops(run: Run) -> list[Process]:
    """The processes whose steps are the run's."""
    stepping = [process for process in run.processes() if process.steps]
    return [process for process in stepping if leads(process)] or stepping


def why_unjudged(run: Run) -> str | None:
    """Why the lack of a leak finding says nothing about this run. None when it does."""
    if run.kind == "snapshot":
        return "a snapshot has no steps and no holders; record the program with `memviewer run`"
    if dead := died_of_memory(run):
        return f"it {memory_ending(dead)}, and growth that began shortly before would not show"
    if gap := lost_rows(run):
        return "the recording is incomplete" + (f" after step {gap.step:,}" if gap.step else "")
    if run.info().get("attach") in ("outside", "waiting"):
        return "it was seen from outside only; `memviewer attach PID --inject` finds holders"
    samples = run.table("samples")
    steps = loop_steps(run)
    if 0 < steps < FEWEST_STEPS:
        return f"{counted(steps, 'step')} cannot tell a leak from warm-up; record 60 or more"
    if not steps and seconds(run) < FEWEST_SECONDS:
        return "no steps were seen, and the run is too short to judge by time; `Recorder.step()` marks them"
    if not len(samples):
        return "the run has no deep sample, so only its totals are known"
    sampled = set(samples["process"].tolist())
    best = 0
    for process in (p for p in loops(run) or run.processes() if p.index in sampled):
        stepped, _, pauses = histories(run, process)
        # The count of nodes is known in each sample with a dump of the heap.
        looks = [one.samples[one.samples["nodes"] >= 0] for one in (stepped, *pauses) if one]
        reach = int(looks[0]["step"].max(initial=0))
        if len(looks[0]) >= FEWEST_SAMPLES and reach < process.steps * _LEAST_REACH:
            return f"its deep samples end at step {reach:,} of {process.steps:,}"
        best = max(best, *map(len, looks))
        if best >= FEWEST_SAMPLES:
            return None
    return f"it has only {counted(best, 'deep sample')} to compare, and it takes {FEWEST_SAMPLES}"


def seconds(run: Run) -> float:
    """From the start of the first process to the last row."""
    starts = run.table("processes")["time"]
    ends = [run.tables.read(name, max(run.tables.length(name) - 1, 0))["time"] for name in ("steps", "watch")]
    times = np.concatenate([starts, run.table("endings")["time"], *ends])
    times = times[np.isfinite(times)]
    return float(np.ptp(times)) if len(times) else 0.0
