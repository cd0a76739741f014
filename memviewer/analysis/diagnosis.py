"""All findings of a run."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from memviewer.analysis import allocator, contention, endings
from memviewer.analysis.common.finding import SEVERITIES, Finding, Kind, Severity
from memviewer.analysis.leaks import peak, verdict
from memviewer.store.core.run import Process, Run

_MOST_PROCESSES = 64
"""Of thousands of short-lived workers, those with the most deep samples are judged."""


def diagnose(run: Run) -> list[Finding]:
    """Most important first."""
    counts = np.bincount(np.maximum(run.table("samples")["process"], 0))
    sampled = [one for one in run.processes() if one.index < len(counts) and counts[one.index]]
    sampled.sort(key=lambda one: (one.name == "DataLoader worker", -counts[one.index]))
    judged = sampled[: _MOST_PROCESSES + sum(one.rank is not None and not one.name for one in sampled)]
    found = _merged({one: verdict.findings(run, one) for one in judged})
    leaks = [finding for finding in found if finding.severity == Severity.LEAK]
    if not leaks:
        found += peak.breakdowns(run, judged)
    found += [*endings.findings(run), *allocator.findings(run, leaks), *contention.findings(run)]
    return sorted(found, key=_importance)


def _merged(by_process: dict[Process, list[Finding]]) -> list[Finding]:
    """One finding for the workers of a rank that all do the same."""
    groups: dict[object, list[Finding]] = {}
    for one, findings in by_process.items():
        for finding in findings:
            rank = one.rank if finding.severity == Severity.LEAK else None
            groups.setdefault((one.role, rank, finding.severity, finding.kind, finding.holder), []).append(
                finding
            )
    merged = []
    for group in groups.values():
        first = min(group, key=_importance)
        others = {finding.process for finding in group if finding.process is not None} - {first.process}
        merged.append(replace(first, similar=tuple(sorted(others))))
    return merged


def _importance(finding: Finding) -> tuple[int, bool, bool, float]:
    pace = finding.bytes_per_second or finding.bytes_per_step or 0.0
    # Of several failures, the last is the one that ended the run.
    size = finding.time if finding.kind == Kind.OOM and finding.device != "cpu" else finding.bytes
    return (
        SEVERITIES.index(finding.severity),
        finding.kind != Kind.OOM,
        finding.severity == Severity.NOTE and bool(finding.figures),
        -(pace if finding.severity == Severity.LEAK else size or 0),
    )
