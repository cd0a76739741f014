"""The one sentence at the top of the window, and the Markdown that tells someone else."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import NamedTuple

from memviewer.analysis import overview
from memviewer.analysis.common.finding import Finding, Kind, Severity, Site
from memviewer.analysis.common.process_groups import process_name
from memviewer.analysis.compare import Comparison, compare, in_own_steps
from memviewer.analysis.peak import anatomies, leading
from memviewer.common.units import counted, format_bytes
from memviewer.gui.model.growth import holders_name, holders_of
from memviewer.gui.model.state import View
from memviewer.gui.model.steps import anatomy_of
from memviewer.gui.model.subject import Subject
from memviewer.reports import peak, wording
from memviewer.reports.comparison import comparison_cards
from memviewer.reports.content import Entry, Report
from memviewer.reports.markdown import markdown, markdown_blocks
from memviewer.store.core.holder_paths import variable_name
from memviewer.store.core.run import Run

_CONTENTS = {
    Kind.RETAINED_GRAPH: "autograd graphs",
    Kind.TENSOR_ACCUMULATION: "tensors",
    Kind.VIEW_PINS_STORAGE: "storage behind small views",
    Kind.REFERENCE_CYCLE: "garbage in reference cycles",
    Kind.PYTHON_HEAP: "Python objects",
    Kind.COPY_ON_WRITE: "pages copied from the parent",
    Kind.NATIVE: "memory outside tensors",
}
_COMPARISONS = {
    "fixed": ("FIXED", "good"),
    "still-leaks": ("STILL LEAKS", "leak"),
    "new-leak": ("NEW LEAK", "leak"),
    "no-leak": ("OK", "good"),
    "unknown": ("UNKNOWN", "note"),
}


class Verdict(NamedTuple):
    tag: str
    ink: str
    sentence: str
    site: Site | None = None

    @property
    def place(self) -> str:
        return f"{PureWindowsPath(self.site.file).name}:{self.site.line}" if self.site else ""


def ranked(run: Run, findings: list[Finding]) -> list[Finding]:
    """A leak comes before the failure that ended the run only if it is in the memory that ran out."""
    failure = next((f for f in findings if f.kind == Kind.OOM and f.severity != Severity.NOTE), None)
    if failure is None or failure.device in (None, "cpu") or not overview.died_of_memory(run):
        return findings
    return sorted(
        findings,
        key=lambda f: not (f is failure or (f.severity, f.device) == (Severity.LEAK, failure.device)),
    )


def leading_finding(findings: tuple[Finding, ...]) -> Finding | None:
    """The one that is the run's verdict. A busy machine or a note is not."""
    return next((f for f in findings if f.severity != Severity.NOTE and f.kind != Kind.CONTENTION), None)


def finding_sentence(subject: Subject, finding: Finding) -> str:
    rate, size, name = wording.rate(finding), format_bytes(finding.bytes), holders_name(finding)
    if finding.severity == Severity.LEAK and rate and finding.shares:
        what = f"{size} of {_CONTENTS.get(finding.kind, 'memory')}"
        rate = in_own_steps(subject.run, finding, rate)
        if finding.kind == Kind.REFERENCE_CYCLE:
            text = f"Up to {what} piles up, at {rate}."
        elif name:
            text = f"{name} {'keep' if len(holders_of(finding)) > 1 else 'keeps'} {what}, growing by {rate}."
        elif finding.holder:
            text = f"{what} piled up, probably for {variable_name(finding.holder)}, growing by {rate}."
        else:
            text = f"{what} piled up with no holder found, growing by {rate}."
    else:
        title = in_own_steps(subject.run, finding, finding.title or finding.kind)
        held = (
            f", held by {variable_name(finding.holder)}"
            if finding.holder and finding.kind == Kind.OOM
            else ""
        )
        text = f"{title[0].upper()}{title[1:]}{held}."
        if finding.kind in (Kind.OOM, Kind.FRAGMENTATION):
            text += f" {finding.summary.partition('. ')[0].partition(';')[0].rstrip('.')}."
    own = next((one for one in subject.processes if one.index == finding.process), None)
    if own is None or len(subject.processes) == 1:
        return text
    return (
        f"In {process_name(own)}"
        + f" and {len(finding.similar):,} more" * bool(finding.similar)
        + f": {text}"
    )


def verdict_of(view: View) -> Verdict:
    subject, run, finding = view.subject, view.subject.run, view.finding
    if view.panel == "compare" and view.pair is not None:
        comparison = comparison_of(view)
        return Verdict(*_COMPARISONS[comparison.verdict], comparison.summary + _peak_change(view, comparison))
    if view.findings is None:
        return Verdict("", "note", "Analysing…")
    dead = overview.died_of_memory(run)
    ending = f"The program {overview.memory_ending(dead)}." if dead else ""
    if finding is not None:
        sentence, failed = finding_sentence(subject, finding), finding.kind == Kind.OOM
        if ending and "out of memory" not in sentence.lower():
            sentence += f" {ending}"
        tag, ink = ("OOM", "leak") if failed else (finding.severity.upper(), str(finding.severity))
        return Verdict(tag, ink, sentence, next((site for site in finding.sites if site.line > 0), None))
    anatomy, site, high = anatomy_of(subject), None, ""
    if anatomy is not None and leading([anatomy]):
        site = anatomy.by_line[0].site if anatomy.by_line else None
        high = f" The peak is {peak.headline(anatomy)}."
        if (highest := format_bytes(anatomy.run_peak_bytes)) != format_bytes(anatomy.bytes):
            high = f" The peak is {highest}, and the highest that was traced {peak.headline(anatomy)}."
    if run.kind == "snapshot" and high:
        return Verdict("PEAK", "accent", high.strip(), site)
    if reason := overview.why_unjudged(run):
        return Verdict("UNKNOWN", "note", f"No verdict on leaks: {reason}.{high}", site)
    steps = overview.loop_steps(run)
    span = f" in {counted(steps, 'step')}" * bool(steps) + " so far" * subject.live
    return Verdict("OK", "good", f"No leak found{span}.{high}", site)


def _peak_change(view: View, comparison: Comparison) -> str:
    """Where no leak is concerned, that is what the runs are compared for."""
    assert view.pair is not None
    if comparison.verdict in ("no-leak", "unknown"):
        for old, new in peak.pairs(*(leading(anatomies(run)) for run in view.pair)):
            sizes = format_bytes(old.bytes), format_bytes(new.bytes)
            change = f"stays at {sizes[0]}" if sizes[0] == sizes[1] else "goes from {} to {}".format(*sizes)
            return f" The traced peak on {peak.devices_of(old, new)} {change}."
    return ""


def comparison_of(view: View) -> Comparison:
    assert view.pair is not None
    before, after = view.pair
    return view.subject.lasting(
        "comparison", (before, after, before.live, after.live), lambda: compare(before, after)
    )


def report_text(view: View) -> str:
    """Of the comparison while that is in view, and else of the run."""
    if view.panel != "compare" or view.pair is None:
        return markdown(Report([view.subject.run]))
    report = Report(view.pair)
    cards = comparison_cards(compare(*view.pair, report.findings_of), report)
    return "\n\n".join(markdown_blocks(cards)) + "\n"


def finding_text(view: View) -> str:
    """All that is known of the finding in the verdict. With none, the report."""
    if view.finding is None or view.panel == "compare":
        return report_text(view)
    report = Report([view.subject.run])
    card = wording.entry_card(report, Entry(view.finding, report.parts[0]))
    return "\n\n".join(markdown_blocks([card])) + "\n"
