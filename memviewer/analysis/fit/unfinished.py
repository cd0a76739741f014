"""What a step that ran out of memory had still to allocate."""

from __future__ import annotations

from collections import Counter

import numpy as np

from memviewer.analysis.fit import operators, optimizers
from memviewer.analysis.fit.step import (
    HIGH,
    LIKELY,
    PASSING,
    Steps,
    alive_at,
    in_phase,
    new_blocks,
    of_category,
)
from memviewer.analysis.fit.timeline import Timeline
from memviewer.analysis.peak.anatomy import Category, StepPhase
from memviewer.analysis.peak.phases import PHASES
from memviewer.store.core.tables import Rows

_GRADIENTS_AT_ONCE = 3
"""Backward adds about this many blocks of the largest activation's size to what forward has kept."""
_FEW_CALLS = 4
"""A layer that one forward pass calls more often is in a loop, whose length is unknown."""


def is_open_ended(steps: Steps) -> bool:
    """Whether nothing shows how much of the forward pass was still to come."""
    if len(steps.backward_moments):
        return False
    owners = {steps.modules.find(number) for number in np.unique(steps.parameters["module"]).tolist()}
    calls = Counter(steps.trace.rows["module"][steps.entries].tolist())
    counts = [count for number, count in calls.items() if steps.modules.find(number) in owners]
    return not counts or max(counts) > _FEW_CALLS


def _unreached(steps: Steps) -> tuple[float, Rows]:
    """The part of the model that was entered, and the parameters of the rest."""
    called = np.unique(steps.trace.rows["module"][steps.entries]).tolist()
    entered, parameters = set(map(steps.modules.find, called)), steps.parameters
    reached = np.array([steps.modules.find(one) in entered for one in parameters["module"].tolist()], bool)
    if len(steps.backward_moments) or not reached.any():
        return 1.0, parameters[:0]
    sizes = parameters["bytes"][:, LIKELY]
    return min(reached.mean(), sizes[reached].sum() / sizes.sum()), parameters[~reached]


def completed(steps: Steps, blocks: Rows, optimizer: str | None) -> Rows:
    """Adds what every update needs, and to the high end of the range a generous guess at the rest."""
    return np.concatenate(
        [_ended(steps, blocks), _rest_of_pass(steps, blocks), _update(steps, blocks, optimizer)]
    )


def _ended(steps: Steps, blocks: Rows) -> Rows:
    blocks = blocks.copy()
    passing = of_category(blocks, Category.ACTIVATIONS, Category.TEMPORARIES)
    blocks["died"][passing] = np.minimum(blocks["died"][passing], steps.end + 1)
    return blocks


def _rest_of_pass(steps: Steps, blocks: Rows) -> Rows:
    passing = blocks[of_category(blocks, *PASSING) & ~in_phase(blocks, StepPhase.OPTIMIZER)]
    passing = passing[passing["power"][:, HIGH] > 0]
    ends = steps.step_ends
    has_finished_one = len(steps.backward_moments) and (ends > steps.backward_moments[0]).any()
    if not len(passing) or has_finished_one:
        return blocks[:0]
    timeline = Timeline(steps, passing)
    moment = timeline.times[timeline.levels(timeline.sizes(1)).argmax()]
    part, unreached = _unreached(steps)
    kept = passing[alive_at(passing, moment) & of_category(passing, Category.ACTIVATIONS)]
    kept["bytes"] *= 1 / part - 1
    largest = passing[[passing["bytes"][:, HIGH].argmax()]]
    # A layer that has not run, or an embedding that is tied to one, may give each row a wider result.
    products = passing[steps.named(passing["kernel"], operators.PRODUCTS) & steps.is_forward(passing)]
    if len(products) and part < 1 and (shape := steps.shape(products["shape"][-1])):
        weights = map(steps.shape, np.unique(steps.parameters["shape"]).tolist())
        widest = max((weight[0] for weight in weights if len(weight) == 2), default=0)
        largest["bytes"] = max(largest["bytes"][0, HIGH], 4 * shape[0] * widest * bool(len(unreached)))
    rest = np.concatenate([kept, np.repeat(largest, _GRADIENTS_AT_ONCE)])
    rest["bytes"][:, : LIKELY + 1] = 0
    rest["born"], rest["died"] = moment, moment + 0.001
    return rest


def _update(steps: Steps, blocks: Rows, name: str | None) -> Rows:
    """The gradients and the state that were missing. For the high end they are there from the start."""
    if (recorded := optimizers.recorded_optimizer(steps)) is None:
        return blocks[:0]
    known = optimizers.OPTIMIZERS.get(name or recorded.like or "")
    optimizer, moment = known or optimizers.OPTIMIZERS["adam"], steps.end + 2
    sizes = optimizers.trained_sizes(steps, recorded.trained_bytes)
    parts = []
    for category, copies in ((Category.GRADIENTS, 1), (Category.OPTIMIZER, optimizer.states)):
        there = blocks[of_category(blocks, category) & alive_at(blocks, moment)]
        whole = np.repeat(sizes, copies)
        missing = np.clip(np.cumsum(whole) - there["bytes"][:, LIKELY].sum(), 0, whole)
        late = new_blocks(missing, moment, np.inf, category)
        late["phase"] = PHASES.index(StepPhase.OPTIMIZER)
        late["bytes"][:, : LIKELY + 1] *= known is not None or category is Category.GRADIENTS
        early = np.concatenate([late, there])
        early["bytes"][:, : LIKELY + 1] = 0
        early["born"], early["died"] = -1, early["born"] - 0.001
        parts += [late, early]
    update = optimizers.update_blocks(steps, optimizer, sizes, moment)
    update["bytes"][:, : LIKELY + 1] *= known is not None
    return np.concatenate([*parts, update])
