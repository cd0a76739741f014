"""The steps as they would be with `torch.utils.checkpoint` around each module of a class."""

from __future__ import annotations

from collections import Counter

import numpy as np

from memviewer.analysis.fit.step import HIGH, LIKELY, Floats, Steps, in_phase, of_category
from memviewer.analysis.peak.anatomy import Category, Content, StepPhase
from memviewer.analysis.peak.blocks import CONTENTS
from memviewer.analysis.peak.phases import PHASES
from memviewer.store.allocator.fold import Ints
from memviewer.store.core.tables import Rows
from recorder.format.traced import EventKind, Mode
from recorder.storage.rows import copied

_INSTANT = 0.01
"""The stretch of time, in moments, into which a second forward pass is put."""


def called_classes(steps: Steps) -> Counter[str]:
    """With the number of their calls."""
    numbers = Counter(steps.trace.rows["module"][steps.entries].tolist())
    classes: Counter[str] = Counter()
    for number in numbers.keys() & steps.callers.keys():
        classes[steps.callers[number][1]] += numbers[number]
    return classes


def outermost_of(steps: Steps, classes: frozenset[str]) -> Ints:
    """By module: the outermost one of the classes that it runs within, or 0."""
    found = np.zeros(max([*steps.callers, int(steps.trace.rows["module"].max(initial=0))]) + 1, np.int64)
    for number, (caller, kind) in sorted(steps.callers.items()):  # A caller has the lower number.
        found[number] = (found[caller] if 0 < caller < number else 0) or number * (kind in classes)
    return found


def _spans(steps: Steps, classes: frozenset[str]) -> tuple[Floats, Floats]:
    """The beginnings and ends of the calls that would be checkpointed: those that build a graph."""
    trace = steps.trace
    moments = trace.where(EventKind.ENTER, EventKind.NODE, EventKind.ALLOC)
    own = trace.devices[steps.device][moments] | (trace.kinds[moments] != EventKind.ALLOC)
    moments = moments[own & (moments < steps.end)]
    modules = np.maximum(trace.rows["module"][moments], 0)
    within = outermost_of(steps, classes)[modules] * ~trace.has(Mode.IN_BACKWARD, moments)
    begins = (trace.kinds[moments] == EventKind.ENTER) & (within == modules) & (within > 0)
    borders = np.flatnonzero(begins | (np.diff(within, prepend=0) != 0))
    whole = begins[borders[:-1]]
    starts, ends = moments[borders[:-1][whole]], moments[borders[1:][whole]] - 0.5
    nodes = trace.where(EventKind.NODE)
    builds = np.searchsorted(nodes, ends) > np.searchsorted(nodes, starts)
    return starts[builds].astype(float), ends[builds]


def checkpointed(steps: Steps, blocks: Rows, classes: frozenset[str]) -> Rows:
    starts, ends = _spans(steps, classes)
    if not len(starts):
        return blocks
    blocks = copied(blocks)

    def span_of(times: Floats) -> Ints:
        place = np.searchsorted(starts, times, "right") - 1
        return np.where((place >= 0) & (times < ends[place]), place, -1)

    made = of_category(blocks, Category.ACTIVATIONS, Category.TEMPORARIES) & in_phase(
        blocks, StepPhase.FORWARD
    )
    span = np.where(made, span_of(blocks["born"]), -1)
    first, last = _backward_of_spans(
        blocks, span_of(blocks["origin"]), span_of(blocks["freed_by"]), len(starts)
    )
    # In a step that died, a graph that backward has not reached is known only by being alive.
    waiting = np.isinf(first[span]) & np.isinf(blocks["died"]) & (steps.failure is not None)
    saved = (span >= 0) & ((span_of(blocks["freed_by"]) == span) | waiting)

    entries, passed = steps.inputs
    results = np.zeros(len(blocks), bool)
    results[passed[(span[passed] >= 0) & (entries > ends[span[passed]])]] = True
    newest = np.full(len(starts), -1.0)
    outlives = (span >= 0) & (blocks["died"] > ends[span]) & ~blocks["weight_like"]
    np.maximum.at(newest, span[outlives], blocks["origin"][outlives])
    last_made = saved & (blocks["origin"] == newest[span]) & ~blocks["weight_like"]

    again = _recomputed(blocks, span, saved, starts, ends, first)
    # The last result may be saved by what follows too. That cannot be seen if it was saved here.
    doubtful = blocks[last_made & ~results]
    doubtful["bytes"][:, : LIKELY + 1] = 0
    doubtful["died"] = first[span[last_made & ~results]] - 2 * _INSTANT
    forward_end = (
        np.append(steps.backward_moments, np.inf)[np.searchsorted(steps.backward_moments, ends)] - 0.5
    )
    until = np.select(
        [results, blocks["cached"]], [first[span] - 2 * _INSTANT, forward_end[span]], ends[span]
    )
    blocks["died"][saved] = np.minimum(blocks["died"], until)[saved]

    # The inputs are kept in their place, until the call's backward is over.
    calls = span_of(entries.astype(float))
    kept = (calls >= 0) & (starts[calls] == entries)
    over = np.where(np.isinf(first), np.inf if steps.failure is not None else -1, last)
    np.maximum.at(blocks["died"], passed[kept], over[calls[kept]] + _INSTANT)
    return copied(blocks, again, doubtful[doubtful["bytes"][:, HIGH] > 0])


def _backward_of_spans(blocks: Rows, made_for: Ints, freed_by: Ints, count: int) -> tuple[Floats, Floats]:
    """The first and last moment of each span's backward. The first is infinite where there was none."""
    made = (made_for >= 0) & in_phase(blocks, StepPhase.BACKWARD)
    spans = np.append(made_for[made], freed_by[freed_by >= 0])
    times = np.append(blocks["born"][made], blocks["died"][freed_by >= 0])
    first, last = np.full(count, np.inf), np.full(count, -1.0)
    np.minimum.at(first, spans, times)
    np.maximum.at(last, spans, times)
    return first, last


def _recomputed(blocks: Rows, span: Ints, saved: Ints, starts: Floats, ends: Floats, first: Floats) -> Rows:
    """The second forward pass of each span, which stops once it has made all that is saved."""
    needed = np.full(len(starts), -1.0)
    np.maximum.at(needed, span[saved], blocks["origin"][saved])
    chosen = (span >= 0) & np.isfinite(first[span]) & (blocks["origin"] <= needed[span])
    again, span, saved = blocks[chosen], span[chosen], saved[chosen]

    def squeezed(times: Floats) -> Floats:
        part = np.minimum((times - starts[span]) / (ends[span] - starts[span]), 1)
        moments: Floats = first[span] - _INSTANT * (1.5 - part)
        return moments

    again["died"] = np.where(saved, again["died"], squeezed(again["died"]))
    again["born"] = squeezed(again["born"])
    again["phase"], again["content"] = PHASES.index(StepPhase.BACKWARD), CONTENTS.index(Content.RECOMPUTED)
    return again
