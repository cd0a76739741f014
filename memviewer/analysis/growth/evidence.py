"""The lines and figures that a finding cites."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from memviewer.analysis.allocator.ledger import last_ledger
from memviewer.analysis.common.finding import Site
from memviewer.analysis.common.sums import sums_by, sums_by_line
from memviewer.analysis.growth.history import History, Track
from memviewer.analysis.growth.thresholds import LINE_SHARE
from memviewer.store.allocator import FREE, allocator_of
from memviewer.store.core.holder_paths import PathLink
from memviewer.store.core.run import Run
from recorder.format import Frame

_MOST_SITES, _MOST_MADE = 5, 3


def storing_lines(track: Track) -> list[Frame]:
    """The statements in the source that add to it. They are matched by name, and may never have run."""
    lines = dict.fromkeys(line for place in _telling_places(track) for line in _lines(track, place, "stored"))
    if not lines and track.parent and track.part.link is PathLink.ITEMS:
        return storing_lines(track.parent)
    return list(lines)


def sites(tracks: Iterable[Track], chained: bool = False) -> tuple[Site, ...]:
    """Where most was allocated, where it is added to its holder, then the rest. The user's lines first."""
    tracks = list(tracks)
    run, stored = tracks[0].history.run, dict.fromkeys(line for t in tracks for line in storing_lines(t))
    made, at_first = Counter[Frame](), Counter[Frame]()
    for track in (inner for top in tracks for inner in top.below()):
        most = Counter[Frame]()
        for place in _telling_places(track):
            most |= _made(track, place)
        made += most
        at_first += _made(track, 0)
    # What it had from the start, such as the buffer that a graph is chained on to, is not what grows.
    largest = _cited(run, made - at_first or made)
    role = "chained" if chained else "stored"
    added = [Site.at(run, frame, role, guessed=not _ran(run, frame)) for frame in stored]
    added.sort(key=lambda site: site.guessed)
    order = [*added[:1], *largest[:1]] if chained else [*largest[:1], *added[:1]]
    unique: dict[tuple[str, int], Site] = {}
    for site in sorted([*order, *largest[1:], *added[1:]], key=lambda site: not site.user):
        unique.setdefault((site.file, site.line), site)
    return tuple(unique.values())[:_MOST_SITES]


def _cited(run: Run, sizes: Counter[Frame]) -> list[Site]:
    most = max(sizes.values(), default=0)
    frames = [frame for frame, size in sizes.most_common() if size >= LINE_SHARE * most]
    return [Site.at(run, frame) for frame in sorted(frames, key=lambda f: not f.user)[:_MOST_MADE]]


def _ran(run: Run, frame: Frame) -> bool:
    """Whether the line is in a stack that was seen while the program ran."""
    stacks = run.tables.read("stacks")
    alike = [n for n in np.flatnonzero(stacks["line"] == frame.line) if run.stack(n)[:1] == (frame,)]
    if np.isin(stacks["caller"], alike).any() or stacks["caller"][alike].any():
        return True
    # A stack of one frame is also how the guess itself is stored.
    cited = run.table("holder_sites")
    made = run.is_text(cited["role"][np.isin(cited["stack"], alike)], "made").any()
    return bool(made or np.isin(run.table("stack_samples")["stack"], alike).any())


def _telling_places(track: Track) -> list[int]:
    """Its fullest row, and an earlier one: a long chain is walked only while it is short."""
    sizes, history = track.rows["retained_bytes"], track.history
    # At the last look the model may be gone, and its parameters then count for the graphs that have them.
    if history.has_last_look and len(sizes) > 2 and track.last["sample"] == history.samples["sample"][-1]:
        sizes = sizes[:-1]
    return sorted({int(np.argmax(sizes)), len(sizes) // 4})


def _lines(track: Track, place: int, role: str) -> Counter[Frame]:
    """Those of one of its rows, with their bytes."""
    run, row = track.history.run, track.rows[place]
    found = run.sample_rows("holder_sites", track.history.process.index, int(row["sample"]))
    found = found[found["holder"] == row["holder"]]
    return sums_by_line(run, found[run.is_text(found["role"], role)][["stack", "bytes"]].tolist())


def _made(track: Track, place: int) -> Counter[Frame]:
    sizes = _lines(track, place, "made")
    # Where nearly all of it has no stack, as on a GPU outside the traced steps, the rest would mislead.
    held = track.rows["tensor_bytes"][place] + track.rows["saved_bytes"][place]
    return sizes if sizes.total() >= LINE_SHARE * held else Counter()


def block_sites(history: History, device: str, since: float, told: Iterable[Site]) -> tuple[Site, ...]:
    """The lines whose live blocks gained most, by the allocator's own record. `told` go last."""
    run, allocator = history.run, allocator_of(history.run, history.process.index, device)
    numbers = history.samples["sample"][history.running][history.x[history.running] >= since]
    numbers = numbers[np.isin(numbers, allocator.samples if allocator else [])]
    if allocator is None or len(numbers) < 2:
        return ()
    ends = (allocator.at_sample(number).blocks for number in numbers[[0, -1]].tolist())
    live = (blocks[blocks["state"] != FREE] for blocks in ends)
    first, last = (sums_by_line(run, sums_by(blocks["stack"], blocks["size"]).items()) for blocks in live)
    lines = {(site.file, site.line) for site in told}
    return tuple(sorted(_cited(run, last - first), key=lambda site: (site.file, site.line) in lines))


def device_of(track: Track) -> str:
    """Nodes and Python objects are in the host's memory, wherever their tensors are."""
    row = track.fullest
    return track.device if row["tensor_bytes"] + row["saved_bytes"] >= row["retained_bytes"] / 4 else "cpu"


def _bytes_left(run: Run, process: int, device: str) -> int | None:
    if device == "cpu":
        available = run.series("watch", "available_bytes", process, points=200).low
        return int(available[-1]) if len(available) else None
    ledger = last_ledger(run, process, device)
    parts = ledger.parts if ledger else {}
    free = parts.get("free")
    return None if free is None else free + (parts.get("cached") or 0)


def moment(history: History, sample: int | None = None) -> dict[str, Any]:
    """The fields of a finding that say where its evidence is: in a sample, by default the last."""
    rows = history.samples if sample is None else history.samples[history.samples["sample"] == sample]
    if not len(rows):
        return {"process": history.process.index, "step": history.process.steps}
    step, time, number = rows[["step", "time", "sample"]][-1].tolist()
    return {"process": history.process.index, "step": step, "time": time, "sample": number}


def rates(history: History, rate: float, since: float, device: str, endless: bool = True) -> dict[str, Any]:
    """The fields of a finding that say how fast it grows, and how long that can go on."""
    left = _bytes_left(history.run, history.process.index, device)
    fields = {"bytes_per_second": history.per_second(rate), "bytes_left": left, "device": device}
    if history.by_step:
        fields |= {"bytes_per_step": round(rate, 0 if rate >= 10 else 2), "since_step": max(round(since), 1)}
        fields["steps_left"] = int(left / rate) if left is not None and endless and rate > 0 else None
    return fields
