"""Memory that only Python's cyclic collector frees, at moments that the program does not control."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.analysis.leaks import evidence
from memviewer.analysis.leaks.history import History, Track
from memviewer.common.units import counted, format_bytes

_LEAST_PER_STEP = 1 << 10
_LEAST_COLLECTED_PER_STEP = 16 << 10
_SIGHTINGS = 3
_WHY = "The collector runs by the count of objects and does not know how large tensors are."


def findings(history: History) -> Iterator[Finding]:
    roots = [track for track in history.tracks if track.origin == "cycle" and track.parent is None]
    named = [(track, rate) for track in roots if (rate := _rate(track)) >= _LEAST_PER_STEP and _recurs(track)]
    collected = list(_collected(history))
    # Samples see only what the collector has left. With one cycle, what it freed was that one's too.
    freed = (collected[0].bytes_per_step or 0) if collected and len(named) == 1 else 0
    yield from [_cycle(track, max(rate, freed)) for track, rate in named] or collected


def _rate(track: Track) -> float:
    """From the age of each pile, or else from how it rose between samples."""
    history, rows, sizes = track.history, track.rows, track["retained_bytes"]
    slopes = np.diff(sizes) / np.maximum(np.diff(track.x), 1e-9)
    rates = [float(np.median(slopes[slopes > 0]))] if (slopes > 0).any() else []
    if history.by_step and (dated := rows[rows["oldest_step"] >= 0]).size:
        steps = history.x[np.searchsorted(history.samples["sample"], dated["sample"])]
        rates.append(
            float(np.median(dated["retained_bytes"] / np.maximum(steps - dated["oldest_step"] - 1, 1)))
        )
    return max(rates, default=0.0)


def _recurs(track: Track) -> bool:
    """Garbage from start-up lies there unchanged. A leak makes more."""
    return len(np.unique(track.rows[["tensors", "oldest_step"]])) >= _SIGHTINGS


def _cycle(track: Track, rate: float) -> Finding:
    history = track.history
    fullest = track.rows[track.rows["retained_bytes"].argmax()]
    inner = max(track.children or [track], key=lambda child: child.rows["retained_bytes"].max())
    size, tensors = int(fullest["retained_bytes"]), counted(int(fullest["tensors"]), "tensor")
    since = track.rows["oldest_step"][0] + 1 if track.rows["oldest_step"][0] >= 0 else track.before
    return Finding(
        Severity.LEAK,
        Kind.REFERENCE_CYCLE,
        f"garbage in a reference cycle, up to {format_bytes(size)} in {tensors} at a time. {_WHY}",
        _fix(track.path, inner.name if inner is not track else ""),
        title=f"{format_bytes(rate)} per {'step' if history.by_step else 'second'}",
        holder=evidence.shortened(inner.path),
        sites=evidence.sites([track]),
        bytes=size,
        estimated=True,
        **evidence.rates(history, rate, float(since), evidence.device_of(track), steady=False),
        **evidence.moment(history, int(fullest["sample"])),
    )


def _fix(path: str, rest: str) -> str:
    name = path.rpartition(" ")[2]
    if name == "ctx":
        return (
            f"An output that is stored as ctx{rest} points back at ctx. Use ctx.save_for_backward() and "
            "ctx.saved_tensors."
        )
    if path.startswith("cycle through function"):
        inner = name.rpartition(".")[2]
        return (
            f"The inner function {inner} refers to itself. Move it out and pass it what it needs, or set "
            f"{inner} = None before returning."
        )
    if name.endswith("()") or "__traceback__" in rest:
        return (
            "An exception that is kept in a variable refers to the frame that has the variable. Keep "
            "str(error), or delete the variable."
        )
    return (
        f"Each {name} refers to itself, maybe through others, and holds {rest.lstrip('. ') or 'tensors'}. "
        f"Make the reference back a weakref, or set it to None when the {name} is done with."
    )


def _collected(history: History) -> Iterator[Finding]:
    """Where the cycle itself was not seen, what the collector freed still shows that there is one."""
    rows = history.run.table("collections", history.process.index)
    rows = rows[rows["step"] > 1]
    if not history.by_step or not len(history.samples) or len(np.unique(rows["step"])) <= _SIGHTINGS:
        return
    span = int(np.ptp(rows["step"]))
    rate = float(rows["freed_bytes"][1:].sum()) / span
    if rate >= _LEAST_COLLECTED_PER_STEP and 2 * span >= history.process.steps - rows["step"][0]:
        size = int(rows["freed_bytes"].max())
        yield Finding(
            Severity.LEAK,
            Kind.REFERENCE_CYCLE,
            f"tensors that only the cyclic collector freed, up to {format_bytes(size)} at a time. {_WHY}",
            "The cycle was gone at each deep sample. Call Recorder.snapshot() inside the step to name it.",
            title=f"{format_bytes(rate)} per step",
            bytes=size,
            estimated=True,
            **evidence.rates(history, rate, float(rows["step"][0]), "cpu", steady=False),
            **evidence.moment(history, int(history.samples["sample"][-1])),
        )
