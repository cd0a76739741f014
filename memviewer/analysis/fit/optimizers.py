"""The steps as they would be with another optimizer, or with gradients summed over several batches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from memviewer.analysis.fit.step import (
    LIKELY,
    Floats,
    NotPredictable,
    Steps,
    alive_at,
    in_phase,
    new_blocks,
    of_category,
    with_content,
)
from memviewer.analysis.peak.anatomy import Category, Content, StepPhase
from memviewer.analysis.peak.blocks import CATEGORIES
from memviewer.analysis.peak.phases import PHASES
from memviewer.analysis.peak.traces import CPU
from memviewer.store.core.tables import Rows
from recorder.format.traced import Mode
from recorder.storage.rows import copied


class Optimizer(NamedTuple):
    states: int
    """Tensors that it keeps for each parameter."""
    divides: bool
    """Its update makes a denominator for each parameter."""
    code: str


OPTIMIZERS = {
    "sgd": Optimizer(0, False, "torch.optim.SGD(parameters, lr=...)"),
    "momentum": Optimizer(1, False, "torch.optim.SGD(parameters, lr=..., momentum=0.9)"),
    "adam": Optimizer(2, True, "torch.optim.AdamW(parameters, lr=...)"),
    "fused": Optimizer(2, False, "torch.optim.AdamW(parameters, lr=..., fused=True)"),
}


class RecordedOptimizer(NamedTuple):
    class_name: str
    like: str | None
    """The key of `OPTIMIZERS` that needs the same memory, if one does."""
    trained_bytes: int
    instances: int


def recorded_optimizer(steps: Steps) -> RecordedOptimizer | None:
    run = steps.trace.run
    rows = run.table("traced_optimizers", steps.trace.process)
    rows = rows[(rows["trace"] == steps.trace.number) & (rows["trained_bytes"] > 0)]
    if not len(rows):
        return None
    kinds = {
        _like(run.text(name), run.text(options)) for name, options in rows[["class_name", "options"]].tolist()
    }
    name = run.text(rows["class_name"][rows["trained_bytes"].argmax()])
    # A wrapper, such as accelerate's, lists the groups of the optimizer inside it once more.
    trained = min(rows["trained_bytes"].sum(), steps.parameters["bytes"][:, LIKELY].sum())
    return RecordedOptimizer(
        name, kinds.pop() if len(kinds) == 1 else None, int(trained), len(set(rows["optimizer"]))
    )


def _like(class_name: str, options: str) -> str | None:
    given = dict(option.partition("=")[::2] for option in options.split())
    if class_name in ("Adam", "AdamW") and given.get("amsgrad") != "True":
        return "fused" if given.get("fused") == "True" else "adam"
    return ("sgd" if given.get("momentum") in ("0", "0.0") else "momentum") if class_name == "SGD" else None


def _gradients(blocks: Rows) -> Rows:
    return blocks[of_category(blocks, Category.GRADIENTS) & ~with_content(blocks, Content.BUCKET)]


def _updates(steps: Steps) -> Floats:
    """For each step with a backward, a moment after it at which all gradients are still there."""
    backward, deaths = steps.backward_moments, np.sort(_gradients(steps.blocks)["died"])
    last = np.searchsorted(backward, steps.step_ends) - 1
    ends, last = steps.step_ends[last >= 0][::-1], last[last >= 0][::-1]
    last, places = np.unique(last, return_index=True)
    freed = np.append(deaths, np.inf)[np.searchsorted(deaths, backward[last], "right")]
    moments: Floats = np.minimum(ends[places], freed) - 0.5
    return moments


def trained_sizes(steps: Steps, total: int) -> Floats:
    """Of the parameters that are updated, in the optimizer's order as far as that shows."""
    gradients, parameters = _gradients(steps.blocks), steps.parameters["bytes"][:, LIKELY]
    if len(updates := _updates(steps)):
        own = gradients[alive_at(gradients, updates[-1])][::-1]
        sizes: Floats = own["bytes"][np.argsort(own["died"], kind="stable"), LIKELY]
        if sizes.sum() >= total / 2 or (len(sizes) and not len(parameters)):
            return sizes
    scaled: Floats = parameters * total / max(parameters.sum(), 1)
    return scaled


def update_blocks(steps: Steps, optimizer: Optimizer, sizes: Floats, moment: float) -> Rows:
    """The temporaries of one update. On a GPU torch updates all parameters at once, on the CPU one by one."""
    if not optimizer.divides or not len(sizes):
        return new_blocks([], 0, 0, Category.TEMPORARIES)
    if steps.device == CPU:
        # A root and a quotient of one parameter, while the quotient of the one before is still there.
        sizes = (2 * sizes + np.append(0, sizes[:-1])).max(keepdims=True)
    blocks = new_blocks(sizes, moment + 0.1, moment + 0.2, Category.TEMPORARIES)
    blocks["phase"] = PHASES.index(StepPhase.OPTIMIZER)
    return blocks


def state_blocks(optimizer: Optimizer, sizes: Floats, born: float) -> Rows:
    blocks = new_blocks(np.repeat(sizes, optimizer.states), born, np.inf, Category.OPTIMIZER)
    blocks["phase"] = PHASES.index(StepPhase.OPTIMIZER)
    return blocks


def with_optimizer(steps: Steps, blocks: Rows, name: str) -> Rows:
    recorded, optimizer = recorded_optimizer(steps), OPTIMIZERS[name]
    if recorded is None:
        raise NotPredictable("the traced step has no optimizer to replace")
    if recorded.like == name:
        return blocks
    blocks, updates = copied(blocks), _updates(steps)
    sizes = trained_sizes(steps, recorded.trained_bytes)
    # Several optimizers update in turn, but all keep their state.
    rest = [max(recorded.trained_bytes - sizes.sum(), 0)] if recorded.instances > 1 else []
    in_update = steps.trace.has(Mode.IN_OPTIMIZER, np.clip(blocks["born"], 0, steps.end - 1).astype(np.int64))
    in_update &= in_phase(blocks, StepPhase.OPTIMIZER) & of_category(blocks, Category.TEMPORARIES)
    blocks["bytes"][of_category(blocks, Category.OPTIMIZER) | in_update] = 0
    has_stepped = not steps.trace.from_start
    born = -1 if has_stepped else updates[0] if len(updates) else None
    added = [] if born is None else [state_blocks(optimizer, np.append(sizes, rest), born)]
    return copied(blocks, *added, *(update_blocks(steps, optimizer, sizes, at) for at in updates))


def as_a_later_step(steps: Steps, blocks: Rows) -> Rows:
    """The first step makes the optimizer's state at its end. If only it was traced, move that up."""
    if not steps.trace.from_start or len(_updates(steps)) != 1:
        return blocks
    blocks = copied(blocks)
    blocks["born"][of_category(blocks, Category.OPTIMIZER) & np.isinf(blocks["died"])] = -1
    return blocks


def with_accumulation(steps: Steps, blocks: Rows) -> Rows:
    """From the second small batch on the gradients exist all along, and each new one is added and freed."""
    blocks = copied(blocks)
    fresh = (
        of_category(blocks, Category.GRADIENTS) & in_phase(blocks, StepPhase.BACKWARD) & (blocks["born"] >= 0)
    )
    fresh &= ~with_content(blocks, Content.BUCKET)
    if not fresh.any():
        return blocks
    summed = blocks[fresh & alive_at(blocks, np.append(blocks["born"][fresh].max(), _updates(steps))[-1])]
    summed["born"], summed["died"] = blocks["born"][fresh | in_phase(blocks, StepPhase.FORWARD)].min(), np.inf
    # The engine hands a node's gradients on before it runs the next node.
    backward = blocks[in_phase(blocks, StepPhase.BACKWARD)]
    turns = np.sort(backward["born"][1:][np.diff(backward["origin"]) != 0])
    following = np.append(turns, np.inf)[np.searchsorted(turns, blocks["born"][fresh], "right")]
    blocks["died"][fresh] = np.minimum(
        np.minimum(following - 0.1, blocks["died"][fresh]), blocks["born"][fresh] + 20
    )
    blocks["category"][fresh] = CATEGORIES.index(Category.TEMPORARIES)
    return copied(blocks, summed)
