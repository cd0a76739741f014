"""The findings of one process, from its steps and from the pauses between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.analysis.common.holder_tree import lies_under
from memviewer.analysis.leaks import cycles, holders, peak, process
from memviewer.analysis.leaks.history import History, histories
from memviewer.common.units import format_bytes
from memviewer.store.core.run import Process, Run
from recorder.format.timeline import Ending

_LONGER = 2.5
"""A pause that is not this many times longer than any before may end as those did."""
_LOADING_SECONDS = 600
_WORTH_A_WORD = 16 << 20


def findings(run: Run, one: Process) -> list[Finding]:
    stepped, before_backward, pauses = histories(run, one)
    found = _of_history(stepped, before_backward)
    for pause in pauses:
        told = {finding.holder or finding.kind for finding in found if finding.severity != Severity.NOTE}
        found += [f for f in _of_pause(pause, before_backward) if (f.holder or f.kind) not in told]
    episodes = list(
        peak.episodes(before_backward, {f.holder or "" for f in found if f.severity != Severity.NOTE})
    )
    explained = tuple(finding.holder or "" for finding in episodes)
    return [*(finding for finding in found if not lies_under(finding.holder, *explained)), *episodes]


def _of_history(history: History, before_backward: History) -> list[Finding]:
    found = [*holders.findings(history, before_backward), *cycles.findings(history)]
    leaks = [finding for finding in found if finding.severity == Severity.LEAK]
    if any(leak.holder for leak in leaks):
        # Tensors of no known holder are then likely to be in parts of it that were not searched.
        found = [finding for finding in found if finding.holder]
    rates = (leak.bytes_per_step if history.by_step else leak.bytes_per_second for leak in leaks)
    return [*found, *process.findings(history, sum(rate or 0 for rate in rates))]


def _of_pause(pause: History, before_backward: History) -> Iterator[Finding]:
    """Loading, evaluation and rollouts all grow for a while, so growth here is a leak only at the end."""
    one, seconds = pause.process, float(np.ptp(pause.x))
    longest = pause.run.series("steps", "duration", one.index, points=64).high.max(initial=0)
    last = pause.samples["step"][0] >= one.steps
    endless = last and (one.ended in (Ending.OOM, Ending.KILLED) or seconds > _LONGER * longest)
    loading = one.ended == Ending.RUNNING and not one.steps and seconds < _LOADING_SECONDS
    feeders = tuple(track.path for track in before_backward.tracks if track.rows["feeds_loss"].max() == 1)
    for finding in _of_history(pause, before_backward):
        if finding.severity == Severity.LEAK and loading:
            summary = (
                f"{finding.summary}. No step has been seen yet, so this may be data that is being loaded."
            )
            yield replace(
                finding, severity=Severity.WARNING, summary=summary, title=f"Growing by {finding.title}"
            )
        elif endless:
            yield finding
        elif finding.severity == Severity.LEAK and finding.holder and (finding.bytes or 0) >= _WORTH_A_WORD:
            graphs = finding.kind == Kind.RETAINED_GRAPH and not lies_under(finding.holder, *feeders)
            yield replace(
                finding,
                severity=Severity.WARNING if graphs else Severity.NOTE,
                kind=Kind.PERIODIC,
                title=f"{format_bytes(finding.bytes)} piles up between two steps",
                summary=f"After step {finding.step:,}, as in an evaluation or a rollout: {finding.summary}.",
                fix=finding.fix if graphs else None,
            )
