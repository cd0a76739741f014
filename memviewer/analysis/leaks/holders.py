"""Verdicts on holders: a leak, a buffer with a bound, a learning curve, or growth that has ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.analysis.leaks import advice, evidence
from memviewer.analysis.leaks.growth import Growth, growths
from memviewer.analysis.leaks.history import History
from memviewer.common.units import counted, format_bytes
from recorder.format.objects import UNREAD_BOUND

_LEAST_PER_STEP, _LEAST_PER_SECOND = 300, 16 << 10
_CURVE_PER_STEP = 2 << 10
"""Up to this, plain numbers are taken for a log that is kept on purpose."""
_WORTH_A_NOTE = 1 << 20
_MOST_OTHERS = 4
_SIDE_EFFECT = 0.02
"""Growth of less than this part of another's, under the same name, is taken to come with it."""


def findings(history: History, before_backward: History) -> Iterator[Finding]:
    feeders = {track.path: int(track.rows["feeds_loss"].max()) for track in before_backward.tracks}
    verdicts: dict[str, list[Growth]] = {}
    for growth in sorted(growths(history), key=lambda growth: -growth.rate):
        if verdict := _verdict(growth):
            verdicts.setdefault(verdict, []).append(growth)
    for group in _related(verdicts.get("leak", [])):
        # With no backward at all, nothing feeds a loss.
        feeds = max(feeders.get(growth.track.path, -1 if feeders else 0) for growth in group)
        yield _leak(group, None if feeds < 0 else bool(feeds))
    for verdict, describe in _NOTES.items():
        for group in _related(verdicts.get(verdict, []))[: 1 if verdict == "curve" else 2]:
            yield describe(group)


def _verdict(growth: Growth) -> str | None:
    track, by_step = growth.track, growth.track.history.by_step
    large = track["retained_bytes"].max() >= _WORTH_A_NOTE
    if growth.trend.shape == "sawtooth":
        return "released" if large and track.origin != "unknown" else None
    if growth.trend.shape == "settled":
        gain = track.gain("retained_bytes", track.x[growth.trend.start])
        return "settled" if gain >= _WORTH_A_NOTE and track.last["items"] >= 0 else None
    if not growth.keeps_old:
        return "larger" if large and growth.trend.steady and track.origin == "user" else None
    if growth.bound is not None:
        return "bounded" if max(_when_full(growth), growth.size) >= _WORTH_A_NOTE else None
    least = _LEAST_PER_STEP if by_step else _LEAST_PER_SECOND
    if growth.only_numbers and growth.rate < least * _CURVE_PER_STEP / _LEAST_PER_STEP:
        return "curve" if track.origin == "user" else None
    return "leak" if growth.rate >= least else None


def _related(growths: list[Growth]) -> list[list[Growth]]:
    """Those of one kind that one object has, or that one line adds to, are one mistake."""
    groups: list[list[Growth]] = []
    known: dict[object, list[Growth]] = {}
    for growth in growths[:200]:
        track = growth.track
        model = track.root if track.type == "Parameter" or track.name == ".grad" else None
        shared = (*evidence.storing_lines(track)[:1], track.parent, model)
        keys = [(growth.kind, key) for key in shared if key is not None]
        group = next((known[key] for key in keys if key in known), [])
        if not group:
            larger = (one for one in groups if one[0].track.root is track.root)
            group = next((one for one in larger if growth.rate < _SIDE_EFFECT * one[0].rate), [])
        if not group:
            groups.append(group)
        group.append(growth)
        known.update(dict.fromkeys(keys, group))
    return groups


def _cited(group: list[Growth], severity: Severity, kind: Kind, title: str, summary: str) -> Finding:
    first = group[0]
    track, run = first.track, first.track.history.run
    others = [growth.trail[-1].path for growth in group[1:]]
    # A second path matters where it holds the items themselves: clearing the first would then free nothing.
    others += [
        run.text(inner.last["also"]) for inner in (first.trail[1:] or first.trail) if inner.last["also"]
    ][:1]
    chained = first.kind == Kind.RETAINED_GRAPH and not first.gains_items
    return Finding(
        severity,
        kind,
        summary,
        title=title,
        holder=evidence.shortened(first.trail[-1].path),
        holder_note=_holder_note(first),
        other_holders=tuple(map(evidence.shortened, others[:_MOST_OTHERS])),
        sites=evidence.sites((growth.track for growth in group), chained),
        bytes=sum(growth.size for growth in group),
        estimated=bool(track.last["estimated"] == 1 or first.share("node_bytes") > 0.2),
        device=evidence.device_of(track),
        **evidence.moment(track.history, int(track.last["sample"])),
    )


def _holder_note(growth: Growth) -> str | None:
    items, kind = growth.rate_of("items"), growth.track.type
    if items <= 0 or growth.trend.shape != "growing":
        return None
    unit = "step" if growth.track.history.by_step else "second"
    pace = (
        f"+{items:,.0f} item{'s' * (items >= 1.5)} per {unit}"
        if items >= 0.95
        else f"+1 item every {1 / items:.2g} {unit}s"
    )
    return f"{'an' if kind[:1].lower() in 'aeiou' else 'a'} {kind}, {pace}"


def _pace(group: list[Growth]) -> str:
    unit = "step" if group[0].track.history.by_step else "second"
    return f"{format_bytes(sum(growth.rate for growth in group))} per {unit}"


def _leak(group: list[Growth], feeds_loss: bool | None) -> Finding:
    first = group[0]
    history = first.track.history
    finding = _cited(group, Severity.LEAK, first.kind, _pace(group), advice.what(first))
    rate = sum(growth.rate for growth in group)
    speed = evidence.rates(history, rate, first.since, finding.device or "cpu", first.trend.steady)
    more = f" The same goes for {counted(len(group) - 1, 'other holder')}." if len(group) > 1 else ""
    finding = replace(finding, fix=advice.fix(first, feeds_loss) + more, **speed)
    if first.track.origin == "unknown":
        fix = (
            "No Python name was found that holds them. Look at where they are made: native code, such as "
            "atexit, a hook or a cache in an extension, may keep them."
        )
        return replace(finding, holder=None, fix=fix)
    return finding


def _when_full(growth: Growth) -> int:
    """0 where the bound could not be read."""
    items = int(growth.filling.last["items"]) if growth.filling else 0
    return round(growth.size * (growth.bound or 0) / max(items, 1))


def _bounded(group: list[Growth]) -> Finding:
    first = group[0]
    name, full = evidence.variable(first.track), sum(map(_when_full, group))
    if first.bound == UNREAD_BOUND:
        title, end = "its limit", "a limit in the source whose value could not be read. Check that it fits"
    else:
        title, end = format_bytes(full), f"its bound of {first.bound:,} items: about {format_bytes(full)}"
    summary = f"{name} grows by {_pace(group)}, up to {end}."
    finding = _cited(group, Severity.NOTE, Kind.BOUNDED, f"A buffer is filling, up to {title}", summary)
    left = evidence.bytes_left(
        first.track.history.run, first.track.history.process.index, finding.device or "cpu"
    )
    if left is not None and full - (finding.bytes or 0) > left:
        title = f"A buffer will not fit: {format_bytes(full)} when full, {format_bytes(left)} left"
        fix = f"Lower the bound of {name}, or store less for each item, such as uint8 frames."
        finding = replace(finding, severity=Severity.WARNING, title=title, fix=fix, bytes_left=left)
    if first.kind in (Kind.RETAINED_GRAPH, Kind.VIEW_PINS_STORAGE):
        summary = f"{finding.summary} Most of that is {advice.what(first)}."
        finding = replace(finding, severity=Severity.WARNING, summary=summary, fix=advice.fix(first, None))
    return finding


def _settled(group: list[Growth]) -> Finding:
    first = group[0]
    track, size = first.track, format_bytes(sum(growth.size for growth in group))
    when = f" by step {track.x[first.trend.end]:,.0f}" if track.history.by_step else ""
    bound = f" It is bounded at {track.last['bound']:,} items." if track.last["bound"] > 0 else ""
    summary = f"{evidence.variable(track)} grew to {size}{when} and has levelled off.{bound}"
    return _cited(group, Severity.NOTE, Kind.BOUNDED, f"Growth that has ended, at {size}", summary)


def _released(group: list[Growth]) -> Finding:
    track = group[0].track
    peak = int(sum(growth.track["retained_bytes"].max() for growth in group))
    summary = (
        f"{evidence.variable(track)} fills up to {format_bytes(peak)} or more, and the program empties it "
        "again."
    )
    finding = _cited(group, Severity.NOTE, Kind.PERIODIC, f"{format_bytes(peak)} comes and goes", summary)
    fullest = track.rows[track.rows["retained_bytes"].argmax()]
    return replace(finding, bytes=peak, **evidence.moment(track.history, int(fullest["sample"])))


def _larger(group: list[Growth]) -> Finding:
    summary = (
        f"{evidence.variable(group[0].track)} gets larger by {_pace(group)}, but holds nothing from earlier "
        "steps. Inputs that get longer do this."
    )
    return _cited(group, Severity.NOTE, Kind.PERIODIC, "Each step needs more than the one before", summary)


def _curve(group: list[Growth]) -> Finding:
    summary = (
        f"{evidence.variable(group[0].track)} gains {_pace(group)} of plain numbers, as a log of losses "
        "does. That is harmless."
    )
    return _cited(group, Severity.NOTE, Kind.BOUNDED, "A list of numbers grows slowly", summary)


_NOTES = {"bounded": _bounded, "released": _released, "settled": _settled, "larger": _larger, "curve": _curve}
