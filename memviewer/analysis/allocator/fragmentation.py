"""Why cached memory cannot be used or given back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memviewer.analysis.allocator.facts import known, own_frame, sites_of
from memviewer.analysis.common.finding import Site
from memviewer.store.allocator import Allocator, State
from memviewer.store.allocator.live import distinct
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
    segments = state.segments
    free, private = segments["size"] - segments["used"], segments["pool"] != 0
    releasable = int(free[~private & (segments["used"] == 0)].sum())
    if (paged := segments["expandable"] & ~private & (segments["used"] > 0)).any():
        page = np.repeat(np.where(segments["small"], SMALL_SEGMENT, LARGE_SEGMENT), state.counts + 1)
        gaps = np.flatnonzero(np.repeat(paged, state.counts + 1) & (state.gaps.size >= page))
        address, size, page = state.gaps.address[gaps], state.gaps.size[gaps], page[gaps]
        # A mapped run starts on a page boundary.
        offset = address - segments["address"][np.searchsorted(segments["address"], address, "right") - 1]
        releasable += int((((offset + size) // page - -(-offset // page)) * page).sum())
    return Cache(releasable, int(free[~private].sum()) - releasable, int(free[private].sum()))


def fragmentation(run: Run, process: int, state: State) -> Fragmentation:
    default = state.segments["pool"] == 0
    sizes = state.gaps.size[np.repeat(default, state.counts + 1) & (state.gaps.size > 0)].astype(float)
    powers = np.frexp(sizes)[1].astype(np.intp)
    counts, totals = np.bincount(powers).tolist(), np.bincount(powers, sizes).tolist()
    segments = state.segments.compress(default & (state.segments["used"] < state.segments["size"]))
    streams, unused = segments["stream"], segments["size"] - segments["used"]
    return Fragmentation(
        cache=cache_of(state),
        largest_free_block_bytes=int(sizes.max(initial=0)),
        histogram=tuple(Bin(1 << n >> 1, count, int(totals[n])) for n, count in enumerate(counts) if count),
        pins=_pins(run, process, state),
        free_by_stream={s: int(unused[streams == s].sum()) for s in np.unique(streams).tolist()},
    )


def _pins(run: Run, process: int, state: State) -> tuple[Pin, ...]:
    segments, live = state.segments, state.live
    pinned = (segments["used"] <= _PINNING_SHARE * segments["size"]) & (segments["pool"] == 0)
    pinned &= ~segments["expandable"] & ~segments["small"]
    rows, counts = np.flatnonzero(np.repeat(pinned, state.counts)), state.counts[pinned]
    share = np.repeat((segments["size"] - segments["used"])[pinned] / np.maximum(counts, 1), counts)
    holders = run.sample_rows("holders", process, -1 if state.sample is None else state.sample)
    path_of = dict(holders[["holder", "path"]].tolist())
    paths, held = distinct(np.array([*(path_of.get(one, 0) for one in state.storages["holder"].tolist()), 0]))
    stacks, made = distinct(live.at("stack", rows))
    frames = [own_frame(run.stack(stack)) for stack in stacks.tolist()]
    origins, which = distinct(held.take(live["storage"][rows]) * len(stacks) + made)
    numbers: dict[tuple[Frame | None, int], int] = {}
    keys = ((frames[origin % len(stacks)], int(paths[origin // len(stacks)])) for origin in origins.tolist())
    group = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)[which]
    totals, pins = np.bincount(group, share), []
    for frame, path in sorted(numbers, key=lambda key: -totals[numbers[key]])[:_MOST_PINS]:
        members = np.flatnonzero(group == numbers[frame, path])
        own = rows[members[np.argsort(-share[members], kind="stable")]]
        pins.append(
            Pin(
                site=next(iter(sites_of(run, [frame])), None),
                holder=run.text(path) or None,
                blocks=len(own),
                bytes=int(live["size"][own].sum()),
                pinned_bytes=round(totals[numbers[frame, path]]),
                since_step=known(live.at("step", own).min()),
                addresses=tuple(live["address"][own].tolist()),
            )
        )
    return tuple(pins)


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
