"""What a report holds, whatever form it is given."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

from memviewer.analysis import allocator, overview, peak
from memviewer.analysis.allocator.causes import TOO_LARGE_A_STEP
from memviewer.analysis.common.finding import SEVERITIES, Finding, Kind, Severity
from memviewer.analysis.common.process_groups import leads
from memviewer.analysis.diagnosis import examine
from memviewer.analysis.fit import Changes, NotPredictable, Predictor
from memviewer.reports.fit import Answer
from memviewer.reports.ignores import Ignores
from memviewer.store.allocator import allocator_of
from memviewer.store.core.run import Process, Run
from recorder.format.timeline import Ending

_MOST_REPLAYS = 2
_WORST_ENDING_FIRST = (
    Ending.OOM,
    Ending.RUNNING,
    Ending.KILLED,
    Ending.EXCEPTION,
    Ending.UNKNOWN,
    Ending.EXIT,
)


class Part:
    """One run of a report."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.findings, self.accounts = examine(run)
        self.processes = {process.index: process for process in run.processes()}
        self.devices = allocator.devices(run)
        self.peaks = overview.peaks(run, self.devices)
        self.anatomies = peak.anatomies(run)
        self.gaps = overview.gaps(run)
        self.complete = overview.lost_rows(run) is None
        self.died_of_memory = overview.died_of_memory(run)
        self.unjudged = overview.why_unjudged(run)
        self.steps = overview.loop_steps(run) or None
        loop = max(overview.loops(run), key=lambda process: process.steps, default=None)
        self.step_source = loop.step_source if loop else None
        self.seconds = overview.seconds(run)

    @cached_property
    def fit(self) -> Answer | None:
        """What would make the step smaller. None where that is unknown, or is not the run's trouble."""
        failures = allocator.ooms(self.run, self.findings) if self.died_of_memory else []
        fatal = [one for one in failures if not one.survived][-1:]
        leaks = any(finding.severity == Severity.LEAK for finding in self.findings)
        if not (fatal and fatal[0].cause in TOO_LARGE_A_STEP) and (leaks or self.died_of_memory):
            return None
        try:
            place = (fatal[0].process, fatal[0].device) if fatal else None
            answer = Answer(Predictor(self.run, place=place), Changes())
        except NotPredictable:
            return None
        return answer if answer.is_short == bool(fatal) else None

    def what_ifs(self) -> dict[tuple[int, str], allocator.WhatIf]:
        """By process and device. A replay takes seconds, so with no device in trouble one is enough."""
        keys = {(f.process, f.device) for f in self.findings if f.kind in (Kind.OOM, Kind.FRAGMENTATION)}
        by_size = sorted(self.devices, key=lambda one: -(one.peak_reserved_bytes or 0))
        chosen = [one for one in by_size if (one.process, one.name) in keys][:_MOST_REPLAYS] or by_size[:1]
        allocators = filter(None, (allocator_of(self.run, one.process, one.name) for one in chosen))
        return {
            (found.process, found.device): found for found in filter(None, map(allocator.what_if, allocators))
        }

    @property
    def ended(self) -> Ending:
        """How the program ended. Parents end their workers by force as a matter of course."""
        everyone = self.processes.values()
        endings = [p.ended for p in everyone if leads(p)]
        if Ending.EXIT not in endings:
            endings += [process.ended for process in everyone if process.ended == Ending.OOM]
        return worst_ending(endings)


@dataclass(frozen=True)
class Entry:
    finding: Finding
    part: Part
    ignored_by: str | None = None
    """The entry of pyproject.toml that made a note of it."""

    @property
    def process(self) -> Process | None:
        return None if self.finding.process is None else self.part.processes.get(self.finding.process)


class Report:
    def __init__(self, runs: Sequence[Run], ignores: Ignores | None = None) -> None:
        self.real_lines = False
        """Whether lines are shown as they are on disk, and not as the recording has them."""
        self.parts = [Part(run) for run in runs]
        self.entries: list[Entry] = []
        """Most important first."""
        for part in self.parts:
            for finding in part.findings:
                rule = ignores.rule_for(finding) if ignores else None
                self.entries.append(
                    Entry(replace(finding, severity=Severity.NOTE) if rule else finding, part, rule)
                )
        self.entries.sort(key=lambda entry: SEVERITIES.index(entry.finding.severity))

    def with_real_lines(self) -> Report:
        """Return the report for the user's own screen. What is made for others never has them."""
        report = copy(self)
        report.real_lines = True
        return report

    def findings_of(self, run: Run) -> list[Finding]:
        return [entry.finding for entry in self.entries if entry.part.run is run]

    def with_severity(self, *severities: Severity) -> list[Entry]:
        return [entry for entry in self.entries if entry.finding.severity in severities]

    @property
    def unjudged(self) -> list[Part]:
        """Runs that show no leak, but could not have shown one."""
        leaking = {entry.part for entry in self.with_severity(Severity.LEAK)}
        return [part for part in self.parts if part.unjudged and part not in leaking]

    @property
    def verdict(self) -> str:
        return "leak" if self.with_severity(Severity.LEAK) else "unknown" if self.unjudged else "no-leak"


def worst_ending(endings: Sequence[Ending]) -> Ending:
    return next((ending for ending in _WORST_ENDING_FIRST if ending in endings), Ending.UNKNOWN)
