"""Processes that ended with a memory error, a kill or an exit code, and how near their limit they were."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from memviewer.analysis.allocator.causes import Cause
from memviewer.analysis.allocator.error_advice import LESS_RAM, MORE_SHARED_MEMORY
from memviewer.analysis.allocator.explanation import explain_message
from memviewer.analysis.allocator.facts import known, own_frame, sites_of
from memviewer.analysis.allocator.messages import ALLOCATORS, Message
from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.analysis.error_facts import memory_error_in
from memviewer.common.units import format_bytes
from memviewer.store.core.run import Process, Run
from recorder.format.memory_errors import DEVICE, MEMORIES, ON_CHIP, RAM
from recorder.format.timeline import Ending
from recorder.system.endings import FOLLOWED

NEAR = 0.1
"""The share of the limit left, below which a kill is put down to memory."""
_LAST_SECONDS = 3.0
_MOST_PROCESSES = 64

# The numbers are Linux's, whatever machine reads the recording.
_BUS, _KILL = 7, 9
_CRASHES = {4: "SIGILL", 6: "SIGABRT", _BUS: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}
_NAMES = {**_CRASHES, 1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", _KILL: "SIGKILL", 13: "SIGPIPE", 15: "SIGTERM"}

_LEAKS_FIRST = "Repair any leak that is listed here."
_NOT_NEAR = " That does not point to memory, unless it took the rest in one burst."
_ROUNDING = 0.01
"""A message gives its sizes with two decimals."""


class _Ending(NamedTuple):
    process: Process
    how: str
    signal: int | None
    code: int | None
    detail: str
    time: float
    stack: int
    message: Message | None
    """The out-of-memory error that it ended with."""


class _Look(NamedTuple):
    """Memory as last seen from outside."""

    rss: int
    left: int
    limit: int
    age: float

    @property
    def near(self) -> bool:
        return self.left < NEAR * self.limit

    def __str__(self) -> str:
        when = f"{self.age:.0f} s before" if self.age > _LAST_SECONDS else "Just before"
        share = 1 - self.left / self.limit
        return (
            f"{when}, it had {format_bytes(self.rss)} resident, and {format_bytes(self.left)} was left of a "
            f"memory limit of {format_bytes(self.limit)} ({share:.0%} in use)."
        )


def findings(run: Run) -> list[Finding]:
    """One finding for each way in which processes ended badly, with the others as `similar`."""
    endings = [ending for ending in _endings(run) if not _has_post_mortem(run, ending)][:_MOST_PROCESSES]
    found = {
        ending: finding for ending in endings if (finding := _judge(run, ending, _last_look(run, ending)))
    }
    grouped: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in _one_for_a_worker_and_its_parent(found):
        grouped.setdefault((finding.severity, finding.kind, finding.title), []).append(finding)
    return [
        dataclasses.replace(first, similar=tuple(f.process for f in rest if f.process is not None))
        for first, *rest in grouped.values()
    ]


def _endings(run: Run) -> list[_Ending]:
    """The endings that may deserve a finding, in the order in which they happened."""
    processes = {process.index: process for process in run.processes()}
    notable: dict[int, _Ending] = {}
    columns = ["process", "time", "how", "signal", "code", "detail", "source", "stack"]
    for index, time, *row in run.table("endings")[columns].tolist():
        how, signal, code, detail, source, stack = row
        process, how, detail = processes.get(index), run.text(how), run.text(detail)
        # A process that says `exit` knows neither its exit code nor of a crash in its last moments.
        if process is None or index in notable or (how != process.ended and process.ended != Ending.EXIT):
            continue
        message = _memory_error(how, detail, run.text(source))
        ending = _Ending(
            process, how, signal if signal > 0 else None, known(code), detail, time, stack, message
        )
        if _is_notable(ending):
            notable[index] = ending
    return sorted(
        notable.values(),
        key=lambda one: (one.message is None, one.message is None and one.process.role != "main", one.time),
    )


def _memory_error(how: str, detail: str, source: str) -> Message | None:
    """The text is read again, since an older recorder knew fewer wordings."""
    if how not in (Ending.OOM, Ending.EXCEPTION):
        return None
    message = memory_error_in(detail)
    if source in MEMORIES and (message is None or message.memory != MEMORIES[source]):
        message = Message(source, probable=how != Ending.OOM and MEMORIES[source] != ON_CHIP)
    if message is None:
        return Message("other") if how == Ending.OOM else None
    # A launcher's word that a rank was killed adds nothing to the rank's own ending.
    return None if message.source == "sigkill" else message


def _is_notable(ending: _Ending) -> bool:
    if ending.message is not None:
        return True
    if ending.how == Ending.EXIT:
        return bool(ending.code) and ending.process.role == "main"
    if ending.process.role == "main":
        return ending.how in (Ending.KILLED, ending.process.ended) and ending.how != Ending.EXCEPTION
    # Pools end their workers with SIGTERM as a matter of course.
    return ending.process.ended == Ending.KILLED and ending.signal in (None, _KILL, *_CRASHES)


def _has_post_mortem(run: Run, ending: _Ending) -> bool:
    """Whether the failed allocation that it died of, or passed on from a child, is in the table `ooms`."""
    message = ending.message
    if message is None or message.source not in (*ALLOCATORS, "other") or message.rejected:
        return False
    rows = run.table("ooms")
    rows = rows[np.isin(rows["process"], _family(run, ending.process))]
    if message.requested is None:
        return len(rows) > 0 and not message.absurd
    sizes = rows["segment_bytes"]
    return bool(((sizes < 0) | (np.abs(sizes / message.requested - 1) <= _ROUNDING)).any())


def _family(run: Run, process: Process) -> list[int]:
    """The process and its descendants."""
    indexes, pids = [process.index], {process.pid} - {None}
    for other in run.processes():  # parents come before their children
        if other.parent_pid in pids:
            indexes.append(other.index)
            pids.add(other.pid)
    return indexes


def _one_for_a_worker_and_its_parent(found: dict[_Ending, Finding]) -> list[Finding]:
    """A worker's death is seen twice: from outside, and in the error that its parent then raises."""
    kept = dict(found)
    for parent, told in found.items():
        if parent.message is None or not parent.message.probable or parent.message.memory == DEVICE:
            continue
        for worker, seen in found.items():
            if worker.signal in (_KILL, _BUS) and worker.process.parent_pid == parent.process.pid:
                if seen.kind == Kind.OOM:  # measured, where the message can only guess
                    kept[worker] = dataclasses.replace(seen, sites=told.sites)
                kept.pop(parent if seen.kind == Kind.OOM else worker, None)
    return list(kept.values())


def _last_look(run: Run, ending: _Ending) -> _Look | None:
    """The least free memory in the last few readings, since memory is freed while a process dies."""
    index, end = ending.process.index, ending.time
    times = run.series("watch", "limit_bytes", index, axis="time", points=100).time
    if not len(times):
        return None
    columns = ("rss", "available_bytes", "limit_bytes")
    recent = (float(times[-1]) - _LAST_SECONDS, math.inf)
    rss, left, limit = (run.series("watch", c, index, axis="time", between=recent) for c in columns)
    if not len(rss.time) == len(left.time) == len(limit.time) or limit.low[-1] <= 0:
        return None
    lasts = left.time >= left.time[-1] - _LAST_SECONDS
    age = max(end - left.time[-1], 0.0)
    return _Look(int(rss.high[lasts].max()), int(left.low[lasts].min()), int(limit.low[-1]), age)


def _judge(run: Run, ending: _Ending, look: _Look | None) -> Finding | None:
    process = ending.process
    when = f" after step {process.steps:,}" if process.steps else ""
    if ending.message is not None:
        finding: Finding | None = _error(run, ending, ending.message, look, when)
    elif ending.how == Ending.EXIT:
        summary = f"The program failed with exit code {ending.code}{when}, so it may not have run to its end."
        finding = Finding(Severity.NOTE, Kind.EXIT, summary, title=f"exited with code {ending.code}")
    else:
        finding = _kill(ending, look, when)
    return finding and dataclasses.replace(
        finding, process=process.index, step=process.steps, time=ending.time
    )


def _error(run: Run, ending: _Ending, message: Message, look: _Look | None, when: str) -> Finding:
    look = look if message.memory == RAM else None
    if look and message.requested and message.requested > look.limit:
        message = dataclasses.replace(message, capacity=look.limit)
    told = explain_message(message)
    first_line = ending.detail.partition("\n")[0]
    name = first_line if message.source == "other" else first_line.partition(":")[0]
    name = (name[:200] or "an error") + ", which followed a memory error" * (FOLLOWED in ending.detail)
    summary = f"The process ended{when} with {name}. {told.summary} {look or ''}".strip()
    if message.probable and look and not look.near and look.age <= _LAST_SECONDS:
        summary += _NOT_NEAR
    may_be_a_leak = told.cause not in (Cause.REQUEST, Cause.KERNEL) and ending.process.steps > 1
    return Finding(
        Severity.WARNING,
        Kind.OOM,
        summary,
        f"{_LEAKS_FIRST} {told.fix}" if may_be_a_leak else told.fix,
        told.title,
        device=told.device,
        sites=sites_of(run, [own_frame(run.stack(ending.stack))], "failed"),
        bytes=told.requested_bytes or (look.rss if look else None),
        bytes_left=look.left if look else None,
        estimated=message.memory == DEVICE,
        figures=told.figures,
    )


def _kill(ending: _Ending, look: _Look | None, when: str) -> Finding | None:
    process, signal = ending.process, ending.signal
    near = look is not None and look.near
    by = f" by {_NAMES.get(signal, f'signal {signal}')}" if signal else ""
    severity, kind, fix = Severity.WARNING, Kind.OOM, f"{_LEAKS_FIRST} {LESS_RAM}"
    if "for want of memory" in ending.detail:
        title, what = "killed for want of RAM", f"was killed by the kernel{when}, for want of memory"
    elif near and process.ended == Ending.UNKNOWN:
        title, what = (
            "ended with little RAM left",
            f"stopped without a word{when}, perhaps for want of memory",
        )
    elif near and signal in (None, _KILL):
        title, what = "probably killed for want of RAM", f"was killed{by}{when}, probably for want of memory"
    elif process.ended == Ending.UNKNOWN or (process.role != "main" and signal is None):
        return None
    elif signal in _CRASHES:
        kind, fix = Kind.KILLED, f"Shared memory may be full. {MORE_SHARED_MEMORY}" if signal == _BUS else ""
        title, what = f"crashed with {_CRASHES[signal]}", f"crashed with {_CRASHES[signal]}{when}"
    else:
        severity = Severity.WARNING if process.role == "main" and signal in (None, _KILL) else Severity.NOTE
        kind, fix = Kind.KILLED, ""
        title, what = f"killed{by}", f"was killed{by}{when}, {ending.detail}".removesuffix(", ")
    summary = f"The process {what}. {look or 'Its memory had not been measured yet.'}"
    if kind == Kind.KILLED and signal in (None, _KILL) and look and look.age <= _LAST_SECONDS:
        summary += _NOT_NEAR
    return Finding(
        severity,
        kind,
        summary,
        fix or None,
        title,
        device="cpu",
        bytes=look.rss if look else None,
        bytes_left=look.left if look else None,
    )
