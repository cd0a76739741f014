"""Two runs of a program side by side: did the fix work?"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from memviewer.analysis import overview
from memviewer.analysis.common.finding import SEVERITIES, Finding, Kind, Severity
from memviewer.analysis.diagnosis import diagnose
from memviewer.analysis.differences import Change, differences
from memviewer.common.units import counted
from memviewer.store.core.run import Run
from recorder.format.source_text import code_of

STATUSES = ("new", "unchanged", "unknown", "gone")
_STEPS_TO_SHOW = 20
"""How long a leak must have had to show again before it counts as gone."""


@dataclass(frozen=True)
class FindingChange:
    status: str
    """One of `STATUSES`. `unchanged` is found in both runs, at whatever rate. `unknown` is found
    before, while the later run could not have shown it."""
    before: Finding | None
    after: Finding | None

    @property
    def finding(self) -> Finding:
        """The later one, if there are two."""
        found = self.after or self.before
        assert found is not None
        return found


@dataclass(frozen=True)
class Comparison:
    verdict: str
    """`fixed`, `still-leaks`, `new-leak`, `no-leak` or `unknown`."""
    summary: str
    findings: list[FindingChange]
    """Most important first."""
    peaks: list[Change]
    steps: tuple[int | None, int | None]
    """Where in each run `categories` and `lines` were measured."""
    categories: list[Change]
    lines: list[Change]
    """Live tensor bytes by the line that allocated them, largest change first."""


def compare(before: Run, after: Run, findings: Callable[[Run], list[Finding]] = diagnose) -> Comparison:
    changes = list(_match(before, findings(before), after, findings(after)))
    changes.sort(
        key=lambda change: (SEVERITIES.index(change.finding.severity), STATUSES.index(change.status))
    )
    old, new = ({(p.device, p.measure): p.bytes for p in overview.peaks(run)} for run in (before, after))
    peaks = [Change(*key, old.get(key), new.get(key)) for key in old | new]
    verdict, summary = _verdict(changes, before, after)
    fails = any(change.after and change.after.kind == Kind.OOM for change in changes)
    if fails and (verdict != "unknown" or not overview.died_of_memory(after)):
        summary += f" {after.name} runs out of memory."
    if verdict in ("fixed", "no-leak") and any(c.after and c.after.still_grows for c in changes):
        summary += f" Memory still grows in {after.name}: see the warning."
    steps, categories, lines = differences(before, after)
    return Comparison(verdict, summary, changes, peaks, steps, categories, lines)


def _match(before: Run, old: list[Finding], after: Run, new: list[Finding]) -> Iterator[FindingChange]:
    """A fix shifts lines and may rename a holder, so likeness is tried from the strongest down."""
    places = [{p.index: (p.role, p.rank) for p in run.processes()} for run in (before, after)]
    likenesses: tuple[Callable[[Finding, int], Any], ...] = (
        lambda f, side: (f.kind, f.holder, f.device, f.process is not None and places[side].get(f.process)),
        lambda f, _: f.holder,
        lambda f, _: next(((f.kind, code_of(s.source)) for s in f.sites if s.user and s.source), None),
    )
    old, new = list(old), list(new)
    for likeness in likenesses:
        for earlier in list(old):
            key = likeness(earlier, 0)
            later = next((f for f in new if _nature(f) == _nature(earlier) and likeness(f, 1) == key), None)
            if key is not None and later is not None:
                old.remove(earlier)
                new.remove(later)
                yield FindingChange("unchanged", earlier, later)
    yield from (FindingChange("new", None, finding) for finding in new)
    for finding in old:
        hidden = finding.severity == Severity.LEAK and _why_hidden(finding, before, after)
        yield FindingChange("unknown" if hidden else "gone", finding, None)


def _nature(finding: Finding) -> tuple[Severity, str]:
    """What two findings must share to be the same. The title of a failure is its cause."""
    return finding.severity, finding.title if finding.kind == Kind.OOM else ""


def in_own_steps(run: Run, finding: Finding, text: str) -> str:
    """A DataLoader worker's steps are its batches, of which it has fewer than the run has steps."""
    if finding.process not in _workers(run):
        return text
    return text.replace("per step", "per batch").replace(" steps", " batches").replace("step ", "batch ")


def _workers(run: Run) -> dict[int | None, int]:
    """The batches of each DataLoader worker."""
    return {one.index: one.steps for one in run.processes() if one.step_source == "batch"}


def _why_hidden(leak: Finding, before: Run, after: Run) -> str | None:
    """Why `after` might not show a leak that is still there."""
    if reason := overview.why_unjudged(after):
        return reason
    old, new = overview.loop_steps(before), overview.loop_steps(after)
    if leak.process in (workers := _workers(before)):
        old, new = workers[leak.process], max(_workers(after).values(), default=new)
    since = leak.since_step or 0
    if new < min(old, since + max(_STEPS_TO_SHOW, since // 2)):
        reason = f"it has only {counted(new, 'step')}, and the leak began at step {since:,}"
        return in_own_steps(before, leak, reason)
    return None


def _verdict(changes: list[FindingChange], before: Run, after: Run) -> tuple[str, str]:
    leaks = {
        s: [c.finding for c in changes if c.status == s and c.finding.severity == Severity.LEAK]
        for s in STATUSES
    }
    tally = {"gone": "gone", "unchanged": "still there", "new": "new"}
    told = ", ".join(f"{counted(len(leaks[s]), 'leak')} {word}" for s, word in tally.items() if leaks[s])
    if leaks["unchanged"] or leaks["new"]:
        return "still-leaks" if leaks["unchanged"] else "new-leak", f"{told}."
    reason = (
        _why_hidden(leaks["unknown"][0], before, after) if leaks["unknown"] else overview.why_unjudged(after)
    )
    if reason:
        return "unknown", f"Cannot say whether {after.name} leaks: {reason}."
    if leaks["gone"]:
        return "fixed", f"{told}, and none found in {after.name}."
    if reason := overview.why_unjudged(before):
        return "no-leak", f"No leak found in {after.name}. Cannot say whether {before.name} leaks: {reason}."
    return "no-leak", "No leak found in either run."
