"""Why cached memory cannot be used or given back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memviewer.analysis.allocator.facts import known, own_frame, sites_of
from memviewer.analysis.common.finding import Site
from memviewer.store.allocator import FREE, Allocator, State
from memviewer.store.core.run import Run
from recorder.format import Frame
from recorder.format.caching import LARGE_SEGMENT, SMALL_SEGMENT

_PINNING_SHARE = 0.25
"""Blocks pin a segment when they fill no more of it than this."""
_MOST_PINS = 20


class Cache(NamedTuple):
    """The free bytes of an allocator."""

    releasable: int
    """What `empty_cache()` would return: wholly free segments, and wholly free pages of expandable ones."""
    stranded: int
    """The rest of the default pool's."""
    private: int
    """In the pools of CUDA graphs and `MemPool`s, which serve nothing else. This is not fragmentation."""


@dataclass(frozen=True)
class Bin:
    smallest: int
    """It counts the free blocks from this power of two up to the next."""
    count: int
    bytes: int


@dataclass(frozen=True)
class Pin:
    """Small blocks from one line, each of which keeps a mostly free segment from being returned."""

    site: Site | None
    holder: str | None
    blocks: int
    bytes: int
    pinned_bytes: int
    """Their share of the free bytes in those segments."""
    since_step: int | None
    addresses: tuple[int, ...]
    """Of its blocks. The one that pins the most comes first."""


@dataclass(frozen=True)
class Fragmentation:
    cache: Cache
    largest_free_block_bytes: int
    histogram: tuple[Bin, ...]
    pins: tuple[Pin, ...]
    """The worst first."""
    free_by_stream: dict[int, int]
    """A free block serves only the stream that it was allocated on."""


@dataclass(frozen=True)
class TrendPoint:
    step: int | None
    time: float | None
    sample: int | None
    event: int | None
    reserved_bytes: int
    allocated_bytes: int
    cache: Cache
    largest_free_block_bytes: int


def cache_of(state: State) -> Cache:
    free = state.blocks[state.blocks["state"] == FREE]
    home = state.segments[free["segment"]]
    private = home["pool"] != 0
    # A mapped run starts on a page boundary.
    page, offset = np.where(home["small"], SMALL_SEGMENT, LARGE_SEGMENT), free["address"] - home["address"]
    pages = np.maximum((offset + free["size"]) // page - -(-offset // page), 0) * page
    whole = np.where(home["used"] == 0, free["size"], np.where(home["expandable"], pages, 0))
    releasable = int(whole[~private].sum())
    return Cache(releasable, int(free["size"][~private].sum()) - releasable, int(free["size"][private].sum()))


def fragmentation(run: Run, process: int, state: State) -> Fragmentation:
    free = state.blocks[state.blocks["state"] == FREE]
    free = free[state.segments["pool"][free["segment"]] == 0]
    powers = np.frexp(free["size"])[1] - 1
    streams = state.segments["stream"][free["segment"]]
    return Fragmentation(
        cache=cache_of(state),
        largest_free_block_bytes=int(free["size"].max(initial=0)),
        histogram=tuple(
            Bin(1 << power, int((powers == power).sum()), int(free["size"][powers == power].sum()))
            for power in np.unique(powers).tolist()
        ),
        pins=_pins(run, process, state),
        free_by_stream={s: int(free["size"][streams == s].sum()) for s in np.unique(streams).tolist()},
    )


def _pins(run: Run, process: int, state: State) -> tuple[Pin, ...]:
    segments = state.segments
    pinned = (segments["used"] <= _PINNING_SHARE * segments["size"]) & (segments["pool"] == 0)
    pinned &= ~segments["expandable"] & ~segments["small"]
    blocks = state.blocks[(state.blocks["state"] != FREE) & pinned[state.blocks["segment"]]]
    home = blocks["segment"]
    share = (segments["size"] - segments["used"])[home] / np.bincount(home, minlength=len(segments))[home]
    holders = run.sample_rows("holders", process, -1 if state.sample is None else state.sample)
    paths = dict(holders[["holder", "path"]].tolist())
    holder = np.append(state.storages["holder"], -1)[blocks["storage"]]
    frames = {stack: own_frame(run.stack(stack)) for stack in np.unique(blocks["stack"]).tolist()}
    groups: dict[tuple[Frame | None, int], list[int]] = {}
    for row, (stack, number) in enumerate(zip(blocks["stack"].tolist(), holder.tolist(), strict=True)):
        groups.setdefault((frames[stack], paths.get(number, 0)), []).append(row)
    worst = sorted(groups.items(), key=lambda group: -share[group[1]].sum())[:_MOST_PINS]
    return tuple(
        Pin(
            site=next(iter(sites_of(run, [frame])), None),
            holder=run.text(path) or None,
            blocks=len(rows),
            bytes=int(blocks["size"][rows].sum()),
            pinned_bytes=round(share[rows].sum()),
            since_step=known(blocks["step"][rows].min()),
            addresses=tuple(blocks["address"][rows][np.argsort(-share[rows], kind="stable")].tolist()),
        )
        for (frame, path), rows in worst
    )


def trend(allocator: Allocator, points: int = 64) -> list[TrendPoint]:
    """The fragmentation at up to `points` deep samples or, for a snapshot, events."""
    samples, trace = allocator.samples, allocator.trace
    by_event = trace is not None and len(samples) < 2
    count = trace.length if trace is not None and by_event else len(samples)
    places = np.unique(np.linspace(0, count - 1, min(points, count)).round().astype(int)).tolist()
    states = (allocator.at_event(at) if by_event else allocator.at_sample(samples[at]) for at in places)
    return [
        TrendPoint(
            s.step,
            s.time,
            s.sample,
            s.event,
            s.reserved_bytes,
            s.allocated_bytes,
            cache_of(s),
            s.largest_free_block_bytes,
        )
        for s in states
    ]
