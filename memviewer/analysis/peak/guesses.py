"""The peak of an allocator's history, which has stacks and nothing else: PyTorch's own snapshots."""

from __future__ import annotations

import math

import numpy as np

from memviewer.analysis.peak.anatomy import Anatomy, Category, StepPhase
from memviewer.analysis.peak.blocks import BLOCK, CATEGORIES
from memviewer.analysis.peak.modules import Modules
from memviewer.analysis.peak.shares import shares
from memviewer.analysis.peak.stacks import StackFacts, StackIndex
from memviewer.store.allocator import Allocator, Trace
from memviewer.store.allocator.fold import ALLOCATED_SIGN
from memviewer.store.core.memory import unknown_rows
from memviewer.store.core.tables import Rows
from recorder.format.allocator import Action

_LOOK_AHEAD = 200_000


def guessed_blocks(trace: Trace, event: int, stacks: StackIndex) -> tuple[Rows, StepPhase | None]:
    """The `BLOCK` records that are alive after an event, and its phase."""
    rows, moment = trace.content(event), trace.events(event, event + 1)[0]
    rows = rows[rows["action"] == Action.BLOCK]
    later = trace.events(event + 1, event + 1 + _LOOK_AHEAD)
    allocations = later[later["action"] == Action.ALLOC]

    def phase_of(stack: int, is_new: bool) -> StepPhase | None:
        # CUDA's backward runs on a thread that has no Python stack.
        facts = stacks.facts(stack)
        return StepPhase.BACKWARD if is_new and not facts.python_frame and has_stacks else facts.phase

    has_stacks = bool(stacks.column(np.append(rows["stack"], allocations["stack"]), "python_frame").any())
    window = next(window for window in trace.windows if event in window)
    before = trace.events(max(window.start, event - _LOOK_AHEAD), event + 1)
    is_new = np.isin(rows["address"], before["address"][before["action"] == Action.ALLOC])
    phase = phase_of(int(moment["stack"]), True) if moment["action"] == Action.ALLOC else None

    # What is freed before the phase of the peak ends was needed by that phase alone.
    moments = np.flatnonzero(later["action"] == Action.ALLOC)
    others = {one for one in np.unique(allocations["stack"]).tolist() if phase_of(one, True) is not phase}
    end = next(iter(moments[np.isin(allocations["stack"], list(others))]), len(later))
    passing = np.isin(rows["address"], later["address"][:end][ALLOCATED_SIGN[later["action"][:end]] < 0])

    live = np.zeros(len(rows), BLOCK)
    live["size"], live["stack"] = rows["size"], rows["stack"]
    live["compiled"] = stacks.column(rows["stack"], "compiled")
    live["category"] = [
        CATEGORIES.index(_category(stacks.facts(stack), phase_of(stack, new), phase, passes))
        for stack, new, passes in zip(rows["stack"].tolist(), is_new.tolist(), passing.tolist(), strict=True)
    ]
    return live, phase


def guessed_anatomy(allocator: Allocator, trace: Trace, stacks: StackIndex) -> Anatomy:
    run, event = allocator.run, int(trace.series(points=1).peak_event[0])
    (live, phase), moment = guessed_blocks(trace, event, stacks), trace.events(event, event + 1)[0]
    total, time = int(live["size"].sum()), float(moment["time"])
    known = live[(live["stack"] != 0) | (live["category"] != CATEGORIES.index(Category.OTHER))]
    return Anatomy(
        process=allocator.process,
        device=allocator.device,
        step=int(moment["step"]) + 1 if moment["step"] >= 0 else None,
        phase=phase,
        no_grad=False,
        guessed=True,
        run_peak_bytes=total,
        time=None if math.isnan(time) else time,
        event=event,
        **shares(run, known, total, stacks, Modules(run, unknown_rows("traced_modules", 0))),
    )


def _category(
    facts: StackFacts, made_in: StepPhase | None, peak_in: StepPhase | None, passing: bool
) -> Category:
    if facts.makes_parameters:
        return Category.PARAMETERS
    if facts.in_ddp:
        return Category.GRADIENTS
    if facts.makes_state:
        return Category.OPTIMIZER
    if made_in is StepPhase.FORWARD:
        return Category.ACTIVATIONS
    if made_in is None:
        return Category.OTHER
    if made_in is peak_in and passing:
        return Category.TEMPORARIES
    return Category.GRADIENTS if made_in is StepPhase.BACKWARD else Category.OPTIMIZER
