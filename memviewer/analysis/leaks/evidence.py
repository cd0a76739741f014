"""The lines, names and figures that a finding cites."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from memviewer.analysis.allocator.ledger import last_ledger
from memviewer.analysis.common.finding import Site
from memviewer.analysis.common.holder_tree import variable_name
from memviewer.analysis.leaks.history import History, Track
from memviewer.store.core.run import Run
from recorder.format import Frame

_MOST_SITES = 5
_LONGEST_HOLDER = 200


def shortened(path: str) -> str:
    half = (_LONGEST_HOLDER - 3) // 2
    return path if len(path) <= _LONGEST_HOLDER else f"{path[:half]}...{path[-half:]}"


def variable(track: Track) -> str:
    return shortened(variable_name(track.path))


def storing_lines(track: Track) -> list[Frame]:
    """The statements in the source that add to it."""
    rows = (row for place in _telling_places(track) for row in _sites_at(track, place, "stored"))
    return list(dict.fromkeys(frame for frame, _ in rows))


def sites(tracks: Iterable[Track], chained: bool = False) -> tuple[Site, ...]:
    """Where most was allocated, where it is added to its holder, then the rest. The user's lines first."""
    tracks = list(tracks)
    run, stored = tracks[0].history.run, dict.fromkeys(line for t in tracks for line in storing_lines(t))
    made: Counter[Frame] = Counter()
    at_first: Counter[Frame] = Counter()
    for track in (inner for top in tracks for inner in top.below()):
        most: Counter[Frame] = Counter()
        for place in _telling_places(track):
            most |= _made(track, place)
        made += most
        at_first += _made(track, 0)
    # What it had from the start, such as the buffer that a graph is chained on to, is not what grows.
    made = made - at_first or made
    largest = [frame for frame, size in made.most_common() if 20 * size >= max(made.values())]
    largest.sort(key=lambda frame: not frame.user)
    added = [(frame, "chained" if chained else "stored") for frame in stored]
    first = [(frame, "made") for frame in largest[:1]]
    order = [*added[:1], *first] if chained else [*first, *added[:1]]
    order += [
        *((frame, "made") for frame in largest[1:3]),
        *added[1:],
    ]
    unique: dict[tuple[str, int], Site] = {}
    for (file, line, function, user), role in sorted(order, key=lambda pair: not pair[0].user):
        if (file, line) not in unique:
            unique[file, line] = Site(file, line, function, role, user, run.source(file).get(line))
    return tuple(unique.values())[:_MOST_SITES]


def _telling_places(track: Track) -> list[int]:
    """Its fullest row, and an earlier one: a long chain is walked only while it is short."""
    sizes, history = track.rows["retained_bytes"], track.history
    # At the last look the model may be gone, and its parameters then count for the graphs that have them.
    if history.has_last_look and len(sizes) > 2 and track.last["sample"] == history.samples["sample"][-1]:
        sizes = sizes[:-1]
    return sorted({int(np.argmax(sizes)), len(sizes) // 4})


def _sites_at(track: Track, place: int, role: str) -> Iterator[tuple[Frame, int]]:
    run, row = track.history.run, track.rows[place]
    found = run.sample_rows("holder_sites", track.history.process.index, int(row["sample"]))
    for site in found[found["holder"] == row["holder"]]:
        if run.text(site["role"]) == role and (stack := run.stack(site["stack"])):
            yield next((frame for frame in stack if frame.user), stack[0]), int(site["bytes"])


def _made(track: Track, place: int) -> Counter[Frame]:
    sizes: Counter[Frame] = Counter()
    for frame, size in _sites_at(track, place, "made"):
        sizes[frame] += size
    return sizes


def device_of(track: Track) -> str:
    """Nodes and Python objects are in the host's memory, wherever their tensors are."""
    row = track.rows[np.argmax(track.rows["retained_bytes"])]
    on_device = row["tensor_bytes"] + row["saved_bytes"] >= row["retained_bytes"] / 4
    return (on_device and track.history.run.text(row["device"])) or "cpu"


def bytes_left(run: Run, process: int, device: str) -> int | None:
    if device == "cpu":
        available = run.series("watch", "available_bytes", process, points=200).low
        return int(available[-1]) if len(available) else None
    ledger = last_ledger(run, process, device)
    parts = ledger.parts if ledger else {}
    free = parts.get("free")
    return None if free is None else free + (parts.get("cached") or 0)


def moment(history: History, sample: int) -> dict[str, Any]:
    """The fields of a finding that say where its evidence is."""
    row = history.samples[history.samples["sample"] == sample][0]
    return {
        "process": history.process.index,
        "step": int(row["step"]),
        "time": float(row["time"]),
        "sample": sample,
    }


def rates(history: History, rate: float, since: float, device: str, steady: bool = True) -> dict[str, Any]:
    """The fields of a finding that say how fast it grows, and how long that can go on."""
    left = bytes_left(history.run, history.process.index, device)
    if not history.by_step:
        return {"bytes_per_second": rate, "bytes_left": left, "device": device}
    return {
        "bytes_per_step": round(rate, 0 if rate >= 10 else 2),
        "bytes_per_second": history.per_second(rate),
        "since_step": max(round(since), 1),
        "bytes_left": left,
        "steps_left": int(left / rate) if left is not None and steady and rate > 0 else None,
        "device": device,
    }
