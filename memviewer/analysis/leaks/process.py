"""Growth of the whole process that no holder explains: native code, malloc, or pages copied after a fork."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.analysis.common.native_sites import native_sites
from memviewer.analysis.leaks import evidence
from memviewer.analysis.leaks.history import History, Track
from memviewer.analysis.leaks.trend import Floats, classify, climb
from memviewer.common.units import format_bytes

_LEAST_GAIN = 4 << 20
_LEAST_COPIED = 16 << 20
_LEAST_UNUSED = 32 << 20
_LEAST_PER_STEP, _LEAST_PER_SECOND = 2 << 10, 64 << 10
_FEWEST_STEPS, _FEWEST_SECONDS = 20, 10.0
_PYTHON_BLOCK = 64
_POINTS = 240
_MEASURED = ("dict", "list", "tuple", "set", "str", "bytes", "Tensor", "ndarray")


class _Counters:
    """Columns of `steps` on one grid, over the span of a history. None where never known."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.x: Floats = np.linspace(history.x[0], history.x[-1 - history.has_last_look], _POINTS)

    def __getitem__(self, column: str) -> Floats | None:
        history, began = self.history, self.history.process.began
        offset = 0.0 if history.by_step else began
        series = history.run.series(
            "steps",
            column,
            history.process.index,
            between=(self.x[0] + offset, self.x[-1] + offset),
            axis="step" if history.by_step else "time",
            points=4 * _POINTS,
        )
        # Of the rows of one step the first is at its end. The others are the timer's.
        x, firsts = np.unique(series.step if history.by_step else series.time - began, return_index=True)
        # Costly counters may have gone unread for the last stretch.
        covered = len(x) >= 8 and x[-1] >= self.x[_POINTS * 3 // 4]
        return np.interp(self.x, x.astype(float), series.low[firsts]) if covered else None

    def held(self, *columns: str) -> Floats:
        return np.interp(self.x, self.history.x, self.history.total(*columns))

    def sampled(self, column: str) -> Floats:
        samples = self.history.samples
        known = samples[column] >= 0
        return np.interp(self.x, self.history.x[known], samples[column][known]) if known.any() else self.x * 0

    def climbing(self, values: Floats | None, least: int) -> tuple[float, float] | None:
        found = None if values is None else climb(self.x, values)
        slowest = _LEAST_PER_STEP if self.history.by_step else _LEAST_PER_SECOND
        return (
            found if found and found[0] >= slowest and found[0] * (self.x[-1] - found[1]) >= least else None
        )


def findings(history: History, explained: float) -> Iterator[Finding]:
    """`explained` is the rate of the leaks that have a holder, whose sizes are partly estimates."""
    x = history.x[: len(history.x) - history.has_last_look]
    if len(x) < 2 or np.ptp(x) < (_FEWEST_STEPS if history.by_step else _FEWEST_SECONDS):
        return
    counters = _Counters(history)
    if copied := counters.climbing(counters.sampled("copied_bytes"), _LEAST_COPIED):
        yield _copy_on_write(history, *copied)
    rss, data, heap, free = (counters[c] for c in ("rss", "data_bytes", "heap_bytes", "heap_free_bytes"))
    resident = counters.climbing(rss, _LEAST_GAIN)
    if resident is None and rss is not None and free is not None:
        resident = counters.climbing(rss - free, _LEAST_GAIN)  # Large temporaries make RSS itself jump.
    if rss is None or data is None or resident is None:
        return
    tensors, own = counters["tensor_bytes"], counters["own_bytes"]
    known = counters.held("node_bytes", "python_bytes") + (0 if own is None else own)
    known += counters.held("tensor_bytes", "saved_bytes") if tensors is None else tensors
    # In use from malloc, or mapped beside it. What malloc holds free is neither.
    in_use = data if free is None else data - free
    native = counters.climbing(None if heap is None else heap - known, _LEAST_GAIN) or counters.climbing(
        in_use - known, 4 * _LEAST_GAIN
    )
    if native and native[0] > explained and resident[0] > native[0] / 4:
        yield _unexplained(counters, *native, sure=heap is not None)
    elif (unused := counters.climbing(free, _LEAST_UNUSED)) and free is not None:
        finding = _fragmentation(history, *unused, int(free[-1]))
        # A leak's blocks are what keeps the holes apart.
        yield replace(finding, severity=Severity.NOTE, fix="Fix the leak first.") if explained else finding
    elif counters.climbing(rss - data, _LEAST_UNUSED) and not copied:
        yield _filling(history, *resident)


def _finding(
    history: History, severity: Severity, kind: Kind, rate: float, since: float, summary: str, fix: str
) -> Finding:
    began = history.x[0] if since <= history.x[0] + np.ptp(history.x) / 5 else since
    return Finding(
        severity,
        kind,
        summary,
        fix,
        title=f"{format_bytes(rate)} per {'step' if history.by_step else 'second'}",
        bytes=round(rate * (history.x[-1] - began)),
        estimated=True,
        **evidence.rates(history, rate, began, "cpu"),
        **evidence.moment(history, int(history.samples["sample"][-1])),
    )


def _copy_on_write(history: History, rate: float, since: float) -> Finding:
    summary = (
        "this forked process is copying pages that it shared with its parent. Reading a Python object "
        "writes its reference count, so each worker ends up with a copy of the data, while its RSS stays "
        "flat."
    )
    fix = (
        "Hold the dataset in a few numpy arrays or tensors, not in a list or dict of many Python objects. "
        "Strings fit into one array of fixed width, or one byte buffer with offsets."
    )
    finding = _finding(history, Severity.LEAK, Kind.COPY_ON_WRITE, rate, since, summary, fix)
    many = [t for t in history.tracks if t.last["items"] >= 1000 and not t.multiplies]
    largest = max(many, key=lambda track: track.last["python_bytes"], default=None)
    if largest is None or largest.last["python_bytes"] < (finding.bytes or 0) / 4:
        return replace(finding, steps_left=None)
    note = (
        f"probably: a {largest.type} of {largest.last['items']:,} items, "
        f"{format_bytes(largest.last['python_bytes'])}"
    )
    return replace(finding, holder=evidence.shortened(largest.path), holder_note=note, steps_left=None)


def _unexplained(counters: _Counters, rate: float, since: float, sure: bool) -> Finding:
    history = counters.history
    blocks = climb(counters.x, counters.sampled("python_blocks"))
    if blocks and blocks[0] * _PYTHON_BLOCK >= rate / 3:
        summary = "Python objects pile up where the search for holders did not reach."
        fix = (
            "Look for a list, dict, logger or figure that the loop adds to. `memviewer run --native` gives "
            "lines. If a gc.collect() now and then stops it, it is garbage in cycles, as closed figures are."
        )
        finding = _finding(history, Severity.LEAK, Kind.PYTHON_HEAP, rate, since, summary, fix)
    else:
        summary = (
            "memory that is in no tensor, autograd graph or Python object: native code holds it, often as "
            "a cache."
        )
        fix = (
            "If shapes change from step to step, pad them to a few fixed ones: oneDNN and cuDNN keep "
            "kernels for each (ONEDNN_PRIMITIVE_CACHE_CAPACITY bounds oneDNN's). Close environments, files "
            "and figures. `memviewer run --native` gives the lines."
        )
        finding = _finding(history, Severity.LEAK, Kind.NATIVE, rate, since, summary, fix)
    finding = replace(finding, sites=native_sites(history.run, history.process.index))
    if suspect := _suspect(history):
        note = f"probably: its {suspect.last['items']:,} items could not be measured in full"
        sites = finding.sites or evidence.sites([suspect])
        finding = replace(finding, holder=evidence.shortened(suspect.path), holder_note=note, sites=sites)
    if sure:
        return finding
    summary = (
        f"{finding.summary} This malloc gives no statistics, so it may also be memory that it holds free."
    )
    return replace(finding, severity=Severity.WARNING, title=f"RSS grows by {finding.title}", summary=summary)


def _suspect(history: History) -> Track | None:
    """A container that keeps gaining objects, such as figures, which may own more than the search saw."""

    def gains_objects(track: Track) -> bool:
        own_classes = any(child.multiplies and child.type not in _MEASURED for child in track.children)
        return (
            own_classes and not track.multiplies and classify(track.x, track["items"], 0.5).shape == "growing"
        )

    return max(filter(gains_objects, history.tracks), key=lambda t: t.last["retained_bytes"], default=None)


def _fragmentation(history: History, rate: float, since: float, free: int) -> Finding:
    summary = (
        f"RSS grows faster than the memory in use: malloc holds {format_bytes(free)} free, in holes between "
        "blocks that live on."
    )
    fix = (
        "Keep small results as Python numbers, or in one tensor that is made in advance. "
        "MALLOC_MMAP_THRESHOLD_=65536, or a preloaded jemalloc, returns large blocks to the system."
    )
    finding = _finding(history, Severity.WARNING, Kind.FRAGMENTATION, rate, since, summary, fix)
    return replace(finding, title=f"malloc fragments by {finding.title}", bytes=free)


def _filling(history: History, rate: float, since: float) -> Finding:
    summary = (
        "RSS grows, but nothing more is allocated: memory that was set aside earlier, such as a replay "
        "buffer from np.zeros or a mapped file, is being touched. That ends when all of it has been."
    )
    finding = _finding(history, Severity.NOTE, Kind.BOUNDED, rate, since, summary, "")
    return replace(
        finding, title=f"RSS grows by {finding.title} into memory set aside", fix=None, steps_left=None
    )
