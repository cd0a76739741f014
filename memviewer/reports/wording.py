"""A report in words, as cards that the terminal and the HTML page lay out each in its own way."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from memviewer.analysis.allocator import DeviceTotals
from memviewer.analysis.common.finding import Finding, Kind, Severity, Site
from memviewer.analysis.common.process_groups import leads, process_label
from memviewer.analysis.overview import memory_ending
from memviewer.common.units import counted, format_bytes, format_seconds
from memviewer.reports.content import Entry, Part, Report
from memviewer.store.control import was_left_running
from recorder.format.timeline import Ending

_MOST_SITES = 3
_FITS = {True: " (would have fitted)", False: " (still out of memory)", None: ""}
_ENDINGS = {
    Ending.EXIT: "ran to its end",
    Ending.EXCEPTION: "ended with an exception",
    Ending.OOM: "ran out of memory",
    Ending.KILLED: "was killed",
    Ending.RUNNING: "still running",
    Ending.UNKNOWN: "how it ended is unknown",
}


class Card(NamedTuple):
    tag: str
    """`LEAK`, `NOTE`, ...; empty for a plain section."""
    headline: str
    rows: tuple[tuple[str, str], ...] = ()
    """Labels and their texts."""
    table: tuple[tuple[str, ...], ...] = ()
    """Rows of a name and its figures."""


def cards(report: Report, brief: bool = False) -> Iterator[Card]:
    """With `brief`, notes are cut down to their headlines when there is something more urgent."""
    urgent = report.with_severity(Severity.LEAK, Severity.WARNING)
    urgent.sort(key=lambda entry: not (entry.finding.kind == Kind.OOM and entry.part.died_of_memory))
    for entry in urgent:
        yield _entry_card(report, entry)
    yield from _verdicts(report, urgent)
    for entry in report.with_severity(Severity.NOTE):
        card = _entry_card(report, entry)
        yield Card(card.tag, card.headline) if brief and urgent else card
    for part in report.parts:
        yield from caveats(report, part)
        if not brief:
            yield from _totals(report, part)


def heading(part: Part) -> str:
    if part.run.kind == "snapshot":
        return f"{part.run.name}: a PyTorch snapshot"
    facts = [f"{counted(part.steps, 'step') if part.steps else 'no steps'} in {format_seconds(part.seconds)}"]
    if len(part.processes) > 1:
        facts.append(f"{len(part.processes):,} processes")
    if part.died_of_memory:
        facts.append(memory_ending(part.died_of_memory))
    elif was_left_running(part.run):
        facts.append("left running")
    elif part.ended == Ending.EXIT and (failed := [f.title for f in part.findings if f.kind == Kind.EXIT]):
        facts.append(failed[0])
    elif part.complete or part.ended != Ending.EXIT:
        facts.append(_ENDINGS[part.ended])
    return f"{part.run.name}: {', '.join(facts)}{'' if part.complete else '; the recording is incomplete'}"


def rate(finding: Finding) -> str | None:
    for size, unit in ((finding.bytes_per_step, "step"), (finding.bytes_per_second, "second")):
        if size is not None:
            return f"{'about ' if finding.estimated else ''}{format_bytes(size)} per {unit}"
    return None


def headline(finding: Finding) -> str:
    speed = rate(finding)
    if finding.severity != Severity.LEAK or speed is None:
        return finding.title or finding.kind
    text = speed if finding.since_step is None else f"{speed} since step {finding.since_step:,}"
    if finding.bytes_left is not None:
        memory = "RAM" if finding.device in (None, "cpu") else finding.device
        text += f"; {format_bytes(finding.bytes_left)} of {memory} left"
        if finding.steps_left is not None:
            rounded = round(finding.steps_left, 1 - int(math.log10(max(finding.steps_left, 1))))
            text += f", gone in about {counted(rounded, 'step')}"
    return text


def finding_rows(entry: Entry) -> list[tuple[str, str]]:
    finding, run = entry.finding, entry.part.run
    folder = (run.info() | (run.info(entry.process.index) if entry.process else {})).get("cwd", "")
    rows = [("what", finding.summary)]
    if finding.holder:
        rows.append(
            ("held by", finding.holder + (f"   ({finding.holder_note})" if finding.holder_note else ""))
        )
    rows += [("also by", holder) for holder in finding.other_holders]
    sites = [site for site in finding.sites if site.user] or finding.sites
    for role in dict.fromkeys(site.role for site in sites):
        alike = [site for site in sites if site.role == role][:_MOST_SITES]
        rows += [(f"{role} at", _site(site, folder)) for site in alike]
    if finding.fix:
        rows.append(("fix", finding.fix))
    return rows


def _site(site: Site, folder: str) -> str:
    file = site.file
    if folder and file.startswith((folder + "/", folder + "\\")):
        file = file[len(folder) + 1 :]
    return f"{file}:{site.line}  {(site.source or '').strip() or site.function}".rstrip()


def _entry_card(report: Report, entry: Entry) -> Card:
    finding, rows = entry.finding, finding_rows(entry)
    if place := _place(report, entry):
        rows.insert(0, ("in", place))
    if entry.ignored_by:
        sizes = filter(None, (rate(finding), finding.bytes and f"{format_bytes(finding.bytes)} in all"))
        text = f"{', '.join(map(str, sizes)) or headline(finding)}; pyproject.toml ignores {entry.ignored_by}"
        return Card("IGNORED", text, tuple(row for row in rows if row[0] != "fix"))
    table = tuple((label, format_bytes(size)) for label, size in finding.figures)
    return Card(finding.severity.upper(), headline(finding), tuple(rows), table)


def _place(report: Report, entry: Entry) -> str:
    words = [entry.part.run.name] if len(report.parts) > 1 else []
    if (process := entry.process) and (len(entry.part.processes) > 1 or process.rank is not None):
        label = process_label(process)
        if not leads(process) and process.rank is not None:
            label += f" of rank {process.rank}"
        words.append(
            label + (f" and {len(entry.finding.similar):,} more like it" if entry.finding.similar else "")
        )
    if entry.finding.device not in (None, "cpu"):
        words.append(str(entry.finding.device))
    return ", ".join(words)


def _verdicts(report: Report, urgent: list[Entry]) -> Iterator[Card]:
    leaking = {entry.part for entry in urgent if entry.finding.severity == Severity.LEAK}
    for part in report.parts:
        if part in leaking:
            continue
        if part.unjudged:
            yield Card("UNKNOWN", f"{_prefix(report, part)}Cannot say whether it leaks: {part.unjudged}.")
            continue
        span = counted(part.steps, "step") if part.steps else format_seconds(part.seconds)
        text = f"{_prefix(report, part)}No leak found in {span}{' so far' if part.run.live else ''}"
        if any(entry.ignored_by and entry.part is part for entry in report.entries):
            text += ", beyond the ignored growth"
        yield Card("OK", text + (", but see the gaps below." if part.gaps or part.run.warnings else "."))


def caveats(report: Report, part: Part) -> Iterator[Card]:
    for warning in part.run.warnings:
        yield Card("GAP", _prefix(report, part) + warning)
    for gap in part.gaps:
        since = f" from step {gap.step:,}" if gap.step else ""
        yield Card("GAP", f"{_prefix(report, part)}{gap.probe}{since}: {gap.reason}")


def _totals(report: Report, part: Part) -> Iterator[Card]:
    def whose(index: int) -> str:
        return f", {process_label(part.processes[index])}" if part.processes.keys() > {index} else ""

    peaks = tuple(
        (
            f"{p.device} {p.measure}{whose(p.process)}{'' if p.exact else ' (highest seen)'}",
            format_bytes(p.bytes),
        )
        for p in part.peaks
    )
    if peaks:
        yield Card("", f"{_prefix(report, part)}Peak memory", table=peaks)
    what_ifs = part.what_ifs()
    for device in part.devices:
        name = f"{_prefix(report, part)}{device.name}{whose(device.process)}"
        yield _device_card(name, device)
        if what_if := what_ifs.get((device.process, device.name)):
            table = tuple(
                (e.setting + _FITS[e.fits], format_bytes(e.peak_reserved_bytes)) for e in what_if.estimates
            )
            title = f"{name}: estimated peak reserved under other allocator settings"
            yield Card("", title, (("model", what_if.match),), table)


def _device_card(name: str, device: DeviceTotals) -> Card:
    state = (
        f"{format_bytes(device.allocated_bytes)} allocated, {format_bytes(device.reserved_bytes)} reserved"
    )
    if device.segments is not None:
        largest = format_bytes(device.largest_free_block_bytes)
        state += f" in {counted(device.segments, 'segment')}; the largest free block is {largest}"
    rows = [("state", state)]
    if device.capacity_bytes:
        rows.insert(
            0, ("device", ", ".join(filter(None, (device.model, format_bytes(device.capacity_bytes)))))
        )
    if device.pinned_host_bytes:
        rows.append(("pinned", f"{format_bytes(device.pinned_host_bytes)} of host memory"))
    ledger = tuple((label, format_bytes(size)) for label, size in device.ledger.rows)
    return Card("", f"{name} at the last look", tuple(rows), ledger)


def _prefix(report: Report, part: Part) -> str:
    return f"{part.run.name}: " if len(report.parts) > 1 else ""
