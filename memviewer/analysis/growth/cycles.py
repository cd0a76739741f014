"""Memory that only Python's cyclic collector frees, at moments that the program does not control."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.analysis.growth import evidence
from memviewer.analysis.growth import thresholds as least
from memviewer.analysis.growth.history import History, Track
from memviewer.analysis.growth.rules import CYCLE_FIXES
from memviewer.common.units import counted, format_bytes
from memviewer.store.core.holder_paths import PathLink, shortened

_WHY = "The collector runs by the count of objects and does not know how large tensors are."


def piles(history: History) -> dict[Track, float]:
    """Garbage that is made again and again, with its rate. That from start-up lies there unchanged."""
    roots = [track for track in history.tracks if track.origin == "cycle" and track.parent is None]
    states = {track: len(np.unique(track.rows[["tensors", "oldest_step"]])) for track in roots}
    recurring = [track for track in roots if states[track] >= least.FEWEST_SAMPLES - 1]
    return {track: rate for track in recurring if (rate := _rate(track)) >= least.GARBAGE_RATE}


def _rate(track: Track) -> float:
    """From the age of each pile, or else from how it rose between samples."""
    slopes = np.diff(track.sizes) / np.diff(track.x)
    steps, ages = track.ages
    by_age = track.at(steps, "retained_bytes") / np.maximum(ages - 1, 1)
    return max((float(np.median(rates)) for rates in (slopes[slopes > 0], by_age) if len(rates)), default=0.0)


def findings(history: History, named: dict[Track, float]) -> Iterator[Finding]:
    rows = history.run.table("collections", history.process.index)
    rows = rows[rows["step"] > 1]
    totals = {name: rows["freed_bytes"][rows["device"] == name].sum() for name in np.unique(rows["device"])}
    fullest = max(totals, key=totals.__getitem__, default=0)
    rows, device = rows[rows["device"] == fullest], history.run.text(fullest) or "cpu"
    freed = 0.0
    if history.has_own_steps and len(np.unique(rows["step"])) >= least.FEWEST_SAMPLES:
        span = int(np.ptp(rows["step"]))
        goes_on = 2 * span >= history.process.steps - rows["step"][0]
        freed = float(rows["freed_bytes"][1:].sum()) / span * goes_on
    for track, rate in named.items():
        # Samples see only what the collector has left. With one cycle, what it freed was that one's too.
        yield _named(track, max(rate, freed) if len(named) == 1 and track.device == device else rate)
    if not named and freed >= least.COLLECTED_RATE:
        size = int(rows["freed_bytes"].max())
        steps, firsts = np.unique(rows["step"], return_index=True)
        piles = np.maximum.reduceat(rows["freed_bytes"], firsts).astype(float)
        yield Finding(
            Severity.LEAK,
            Kind.REFERENCE_CYCLE,
            f"tensors that only the cyclic collector freed, up to {format_bytes(size)} at a time. {_WHY}",
            "The cycle was gone at each deep sample. Call Recorder.snapshot() inside the step to name it.",
            title=f"{format_bytes(freed)} per step",
            bytes=size,
            shares=(history.share(steps.astype(float), piles),),
            estimated=True,
            **evidence.rates(history, freed, float(rows["step"][0]), device, endless=False),
            **evidence.moment(history),
        )


def _named(track: Track, rate: float) -> Finding:
    history, fullest = track.history, track.fullest
    inner = max(track.children or [track], key=lambda child: child.peak)
    size, tensors = format_bytes(track.peak), counted(int(fullest["tensors"]), "tensor")
    since = track.rows["oldest_step"][0] + 1 if track.rows["oldest_step"][0] >= 0 else track.before
    holds_error = any(one.part.name == "__traceback__" for one in track.below())
    link = PathLink.CALL_CYCLE if holds_error else track.part.link
    fix = CYCLE_FIXES.get(link, CYCLE_FIXES[PathLink.OBJECT_CYCLE])
    return Finding(
        Severity.LEAK,
        Kind.REFERENCE_CYCLE,
        f"garbage in a reference cycle, up to {size} in {tensors} at a time. {_WHY}",
        fix.format(name=track.part.name, inner="tensors" if inner is track else inner.part.name.lstrip(". ")),
        title=f"{format_bytes(rate)} per {history.unit}",
        holder=shortened(inner.path),
        sites=evidence.sites([track]),
        bytes=track.peak,
        shares=(track.share(),),
        estimated=True,
        **evidence.rates(history, rate, float(since), evidence.device_of(track), endless=False),
        **evidence.moment(history, int(fullest["sample"])),
    )
