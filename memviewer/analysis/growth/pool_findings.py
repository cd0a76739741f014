"""Findings about growth that the counters show and no holder claims."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memviewer.analysis.allocator.ledger import last_ledger
from memviewer.analysis.common.finding import Finding, Kind, Severity, Site
from memviewer.analysis.common.native_sites import native_sites
from memviewer.analysis.growth import evidence
from memviewer.analysis.growth import thresholds as least
from memviewer.analysis.growth.attribute import Account, Attribution
from memviewer.analysis.growth.detect import detect
from memviewer.analysis.growth.history import History, Track
from memviewer.analysis.growth.holder_findings import will_not_fit
from memviewer.analysis.growth.holders import Growth, Outcome
from memviewer.analysis.growth.pools import HELD, MemoryPool, PoolKind
from memviewer.analysis.growth.rules import MODE_FIXES, variables
from memviewer.common.units import format_bytes
from memviewer.store.core.holder_paths import shortened

_PYTHON_BLOCK = 64
"""The typical bytes of a small Python object."""
_MEASURED_TYPES = ("dict", "list", "tuple", "set", "str", "bytes", "Tensor", "ndarray")
"""A dump knows the whole size of these. Other objects may own native memory."""
_UNNAMED_FIX = (
    "Look at where they are made, and at what they are passed to: an extension, a hook or a cache in native "
    "code may keep them. Drop that reference, or pass it a smaller copy."
)
_UNDUMPED = "arrays, Python objects or native memory. Too few dumps were taken in that time to name a holder."
_UNDUMPED_FIX = (
    "Look for what this process is sent or adds to at each step, such as a Manager's list, and drain or "
    "bound it. A longer recording names the holder."
)
_OUTSIDE = (
    Kind.NATIVE,
    "memory on {device} outside PyTorch's allocator, where no tensor shows it.",
    "Look for what the loop creates again and again without PyTorch's allocator: process groups, CUDA "
    "graphs, kernels or cuFFT plans for ever new shapes, simulator environments that are never closed, or "
    "another library's arrays. Create them once, or release them.",
)
_TEXTS = {
    PoolKind.TENSORS: (Kind.TENSOR_ACCUMULATION, "tensors that are never released.", _UNNAMED_FIX),
    PoolKind.HEAP: (
        Kind.NATIVE,
        "memory that is in no tensor, autograd graph or Python object: native code holds it, often as a "
        "cache.",
        "If shapes change from step to step, pad them to a few fixed ones: oneDNN and cuDNN keep kernels for "
        "each (ONEDNN_PRIMITIVE_CACHE_CAPACITY bounds oneDNN's). Close environments, files and figures. "
        "`memviewer run --native` gives the lines.",
    ),
    PoolKind.SHARED: (
        Kind.TENSOR_ACCUMULATION,
        "shared memory, as of batches from DataLoader workers or tensors sent through a queue.",
        "Keep a .clone() of what you need from such a tensor, and close and unlink each SharedMemory.",
    ),
    PoolKind.OUTSIDE: _OUTSIDE,
    PoolKind.DEVICE: _OUTSIDE,
    PoolKind.COPIED: (
        Kind.COPY_ON_WRITE,
        "this forked process is copying pages that it shared with its parent. Reading a Python object writes "
        "its reference count, so each worker ends up with a copy of the data, while its RSS stays flat.",
        "Hold the dataset in a few numpy arrays or tensors, not in a list or dict of many Python objects. "
        "Strings fit into one array of fixed width, or one byte buffer with offsets.",
    ),
    PoolKind.FREE: (
        Kind.FRAGMENTATION,
        "RSS grows faster than the memory in use: malloc holds more and more free, in holes between blocks "
        "that live on.",
        "Keep small results as Python numbers, or in one tensor that is made in advance. "
        "MALLOC_MMAP_THRESHOLD_=65536, or a preloaded jemalloc, returns large blocks to the system.",
    ),
    PoolKind.TOUCHED: (
        Kind.BOUNDED,
        "RSS grows, but nothing more is allocated: memory that was set aside earlier, such as a replay "
        "buffer from np.zeros or a mapped file, is being touched. That ends when all of it has been.",
        "",
    ),
}


def findings(attribution: Attribution, told: list[Finding]) -> Iterator[Finding]:
    """`told` are the findings that have a holder."""
    history = attribution.history
    unnamed = [growth for growth in attribution.unnamed if growth.outcome is Outcome.LEAK]
    leaks = [finding for finding in told if finding.severity == Severity.LEAK]
    held = [pool for pool in attribution.pools if pool.kind in HELD]
    piles_up = bool(leaks) or any(pool.gain(pool.trend.rate) >= least.PAGE_GAIN for pool in held)
    for account in attribution.accounts:
        pool = account.pool
        here = [g for g in unnamed if pool.kind is PoolKind.TENSORS and g.track.device == pool.device]
        if pool.is_notable(pool.trend.rate):
            unnamed = [growth for growth in unnamed if growth not in here]
        # Blocks that pile up are what keeps malloc's holes apart.
        if not account.unexplained or (pool.kind is PoolKind.FREE and piles_up):
            continue
        finding = _finding(history, pool.kind, account.remainder, pool.trend.since, pool.device)
        finding = _with_counter(finding, pool)
        if pool.kind is PoolKind.TENSORS:
            lines = [site for other in told for site in other.sites]
            finding = _unnamed_tensors(finding, history, pool.trend.start, here, lines)
        elif pool.kind is PoolKind.HEAP:
            finding = _heap(finding, account, attribution.growths)
        elif refine := _REFINEMENTS.get(pool.kind):
            finding = refine(finding, pool)
        if finding.severity != Severity.NOTE or (finding.bytes or 0) >= least.PAGE_GAIN:
            yield finding
    # Too small for the pool to show.
    for growth in unnamed:
        if growth.rate >= least.HOLDER_RATE * history.scale:
            finding = _finding(history, PoolKind.TENSORS, growth.rate, growth.since, growth.track.device)
            yield _unnamed_tensors(finding, history, growth.since, [growth], [])


def _finding(history: History, pool: PoolKind, rate: float, since: float, device: str) -> Finding:
    kind, summary, fix = _TEXTS[pool]
    end = history.clock.steps if history.clock else history.x.max(initial=since)
    return Finding(
        Severity.LEAK,
        kind,
        summary.format(device=device),
        fix or None,
        title=f"{format_bytes(rate)} per {history.unit}",
        bytes=round(rate * (end - since)),
        shares=(history.share(np.array([since, end]), np.array([0, rate * (end - since)])),),
        estimated=True,
        **evidence.rates(history, rate, since, device),
        **evidence.moment(history),
    )


def _with_counter(finding: Finding, pool: MemoryPool) -> Finding:
    gain, later = pool.y - np.interp(pool.trend.since, pool.x, pool.y), pool.x >= pool.trend.since
    counter = pool.history.steps_or_times(pool.x[later]), gain[later]
    return replace(finding, shares=(finding.shares[0]._replace(counter=counter),))


def _why_no_holder(history: History) -> str:
    samples = history.samples[len(history.samples) // 2 :]
    if not ((samples["census"] == 1) & (samples["complete"] != 0)).any():
        return "No dump of the whole heap was finished in that time, so their holder is not known."
    return "No Python name reaches them."


def _mode_fix(history: History, mode: str) -> str | None:
    """If a mode of torch was on whenever it was looked for in the later half of the run."""
    rows = history.run.table("modes", history.process.index)
    late = rows[mode][rows["step"] > history.process.steps // 2]
    return MODE_FIXES[mode] if len(late) and (late == 1).mean() > 0.5 else None


def _unnamed_tensors(
    finding: Finding, history: History, since: float, seen: list[Growth], told: list[Site]
) -> Finding:
    lines = evidence.block_sites(history, finding.device or "cpu", since, told)
    return replace(
        finding,
        summary=f"{format_bytes(finding.bytes)} of {finding.summary} {_why_no_holder(history)}",
        sites=lines or (evidence.sites(growth.track for growth in seen) if seen else ()),
        fix=_mode_fix(history, "autocast") or finding.fix,
    )


def _heap(finding: Finding, account: Account, growths: list[Growth]) -> Finding:
    history = account.pool.history
    finding = replace(finding, sites=native_sites(history.run, history.process.index))
    blocks = detect(*history.sampled("python_blocks"))
    if fix := _mode_fix(history, "profiler"):
        return replace(finding, fix=fix)
    if (history.x >= account.pool.trend.since).sum() < least.FEWEST_SAMPLES:
        finding = replace(finding, summary=_UNDUMPED, fix=_UNDUMPED_FIX)
    elif blocks.rate * _PYTHON_BLOCK >= least.MAIN_SHARE * account.remainder:
        finding = replace(
            finding,
            kind=Kind.PYTHON_HEAP,
            summary="Python objects pile up, and no dump showed a holder for them.",
            fix="Look for a list, dict, logger or figure that the loop adds to. `memviewer run --native` "
            "gives lines. If a gc.collect() now and then stops it, it is garbage in cycles.",
        )
    # A container that keeps gaining objects such as images, which own more than a dump can see.
    opaque = [g for g in growths if g.trend.grows and any(map(_is_opaque, g.track.below()))]
    opaque = [growth for growth in opaque if growth.track.origin != "native"]
    if suspect := max(opaque, key=lambda growth: growth.size, default=None):
        track = suspect.track
        note = "probably: the objects in it could not be measured in full"
        sites = finding.sites or evidence.sites([track])
        finding = replace(finding, holder=shortened(track.path), holder_note=note, sites=sites)
    if suspect and suspect.bound:
        doubt = f"If {suspect.track.variable} holds it, it ends at {suspect.bound:,} items."
    elif not len(history.counter("steps", "heap_bytes")[0]):
        doubt = "This malloc gives no statistics, so it may be memory that it holds free."
    elif not account.pool.trend.regular:
        doubt = "It rose only a few times, as it also does when a library is first used. Record for longer."
    else:
        return finding
    summary = f"{finding.summary} {doubt}"
    return replace(finding, severity=Severity.WARNING, title=f"RSS grows by {finding.title}", summary=summary)


def _is_opaque(track: Track) -> bool:
    return track.multiplies and track.type not in ("", *_MEASURED_TYPES) and not track.last["tensors"]


def _copied(finding: Finding, pool: MemoryPool) -> Finding:
    finding = replace(finding, steps_left=None)
    many = [track for track in pool.history.tracks if track.is_container and not track.multiplies]
    largest = max(many, key=lambda track: track.last["python_bytes"], default=None)
    if largest is None or largest.last["python_bytes"] < least.MAIN_SHARE * (finding.bytes or 0):
        return finding
    size = format_bytes(largest.last["python_bytes"])
    note = f"probably: a {largest.type} of {largest.last['items']:,} items, {size}"
    return replace(finding, holder=shortened(largest.path), holder_note=note)


def _outside(finding: Finding, pool: MemoryPool) -> Finding:
    ledger = last_ledger(pool.history.run, pool.history.process.index, pool.device)
    title = f"{finding.title} outside the allocator"
    finding = replace(finding, title=title, figures=ledger.rows if ledger else ())
    if pool.kind is PoolKind.OUTSIDE:
        return finding
    summary = f"{finding.summary} NVML does not say which process holds it, so it may be another's."
    return replace(finding, severity=Severity.WARNING, summary=summary)


def _free(finding: Finding, pool: MemoryPool) -> Finding:
    resident = pool.trend.rate_of(*pool.history.counter("steps", "rss"))
    # Free memory also rises as a program releases what it has loaded, and then takes no more RAM.
    if resident < pool.trend.rate / 2 or pool.gain(resident) < 2 * least.PAGE_GAIN:
        return replace(finding, severity=Severity.NOTE, bytes=0)
    return replace(
        finding,
        severity=Severity.WARNING,
        title=f"malloc fragments by {finding.title}",
        bytes=int(pool.y[-1]),
        shares=(pool.history.share(pool.x, pool.y),),
    )


def _touched(finding: Finding, pool: MemoryPool) -> Finding:
    """Large arrays take RAM only as they are written, so their sizes say what is still to come."""
    history = pool.history
    resident, tensors = (history.counter("steps", name)[1].max(initial=0) for name in ("rss", "tensor_bytes"))
    # Tensors that torch's allocator did not make may be mapped files, which never have to fit.
    sizes = {
        track: track.last["python_bytes"] + min(track.last["tensor_bytes"], tensors) * (track.device == "cpu")
        for track in history.tracks
        if track.type in ("ndarray", "Tensor") and track.last["sample"] >= history.samples["sample"][-2:][0]
    }
    most = max(sizes.values(), default=0)
    arrays = sorted((t for t in sizes if sizes[t] > least.COUNTING_ERROR * most), key=lambda t: -sizes[t])
    full = int(sum(sizes.values()))
    if arrays and full >= (finding.bytes or 0):
        name, size, paths = variables(arrays), format_bytes(full), [shortened(t.path) for t in arrays]
        summary = f"{name}: {size} were set aside, and take RAM as they are written, at {finding.title}."
        finding = replace(finding, summary=summary, holder=paths[0], other_holders=tuple(paths[1:4]))
        if finding.bytes_left is not None and full - resident > finding.bytes_left:
            return will_not_fit(finding, name, full)
    title = f"RSS grows by {finding.title} into memory set aside"
    return replace(finding, severity=Severity.NOTE, title=title, steps_left=None)


_REFINEMENTS = {
    PoolKind.COPIED: _copied,
    PoolKind.OUTSIDE: _outside,
    PoolKind.DEVICE: _outside,
    PoolKind.FREE: _free,
    PoolKind.TOUCHED: _touched,
}
