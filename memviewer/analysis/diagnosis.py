"""All findings of a run."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from memviewer.analysis import allocator, contention, endings, overview, peak
from memviewer.analysis.common.finding import SEVERITIES, Finding, Kind, Severity
from memviewer.analysis.growth.attribute import Account
from memviewer.analysis.growth.verdict import process_growth
from memviewer.store.core.run import Process, Run

_MOST_PROCESSES = 64
"""Of thousands of short-lived workers, those with the most deep samples are judged."""


class Diagnosis(NamedTuple):
    findings: list[Finding]
    """Most important first."""
    accounts: list[Account]
    """What each pool of each process that was judged has done."""


def diagnose(run: Run) -> list[Finding]:
    return examine(run).findings


def examine(run: Run) -> Diagnosis:
    samples = Counter(run.table("samples")["process"].tolist())
    recorded = [one for one in run.processes() if one.start or samples[one.index]]
    recorded.sort(key=lambda one: (one.name == "DataLoader worker", -samples[one.index]))
    judged = recorded[: _MOST_PROCESSES + sum(one.rank is not None and not one.name for one in recorded)]
    loop = max(overview.loops(run), key=lambda one: one.steps, default=None)
    growth = {one: process_growth(run, one, loop) for one in judged}
    found = _merged({one: findings for one, (findings, _) in growth.items()})
    leaks = [finding for finding in found if finding.severity == Severity.LEAK]
    if not leaks:
        found += peak.notes(run)
    # Growth outside the allocator may be another process's, and can cause a failure all the same.
    suspects = [
        f for f in found if f.severity == Severity.LEAK or (f.kind == Kind.NATIVE and f.device != "cpu")
    ]
    found += [*endings.findings(run), *allocator.findings(run, suspects), *contention.findings(run)]
    accounts = [account for _, its in growth.values() for account in its]
    return Diagnosis(sorted(found, key=_importance), accounts)


def _merged(by_process: dict[Process, list[Finding]]) -> list[Finding]:
    """One finding for the workers of a rank that all do the same."""
    groups: dict[object, list[Finding]] = {}
    for one, findings in by_process.items():
        for finding in findings:
            rank = one.rank if finding.severity == Severity.LEAK else None
            cause = finding.holder or (finding.fix, (finding.device or "").partition(":")[0])
            groups.setdefault((one.role, rank, finding.severity, finding.kind, cause), []).append(finding)
    merged = []
    for group in groups.values():
        first = min(group, key=_importance)
        others = {finding.process for finding in group if finding.process is not None} - {first.process}
        merged.append(replace(first, similar=tuple(sorted(others))))
    return merged


def _importance(finding: Finding) -> tuple[int, bool, int, float]:
    pace = finding.bytes_per_second or finding.bytes_per_step or 0.0
    # Of several failures, the last is the one that ended the run.
    size = finding.time if finding.kind == Kind.OOM and finding.device != "cpu" else finding.bytes
    return (
        SEVERITIES.index(finding.severity),
        finding.kind != Kind.OOM,
        (finding.severity == Severity.NOTE) * (bool(finding.figures) + 2 * (finding.kind == Kind.CONTENTION)),
        -(pace if finding.severity == Severity.LEAK else size or 0),
    )
