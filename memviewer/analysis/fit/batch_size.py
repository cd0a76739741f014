"""Which dimension of the model's inputs is the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from memviewer.analysis.common.sums import sums_by
from memviewer.analysis.fit import operators
from memviewer.analysis.fit.step import LIKELY, NotPredictable, Shape, Steps, of_category
from memviewer.analysis.peak.anatomy import Category
from recorder.format.traced import Mode

_NEARLY_ALL = 0.8
"""The batch size divides this part of the activations that any other dimension of the inputs divides."""
_MOST_LAYERS = 4
_STATE_IT = "give it with --recorded-batch-size, or add a recording at another batch size"


class BatchSize(NamedTuple):
    size: int
    source: str
    """How it is known, in words."""
    largest_input: Shape = ()

    def own_to(self, shape: Shape) -> int:
        """The batch size of another step, whose largest input has this shape."""
        alike = self.size in self.largest_input[:2] and len(shape) == len(self.largest_input)
        return shape[self.largest_input.index(self.size)] if alike else self.size


def _inputs(steps: Steps) -> list[tuple[int, Shape]]:
    """The step and the shape of each input, largest first. A view has the shape of its base.

    They are of the calls of the model that train, or of all if none does.
    """
    calls = steps.model_calls
    training = calls[steps.trace.has(Mode.GRAD_ENABLED, calls)] if len(steps.backward_moments) else calls
    entries, passed = steps.inputs
    blocks = steps.blocks[passed]
    chosen = np.isin(entries, training) & (blocks["elements"] > 1)
    if (data := chosen & of_category(blocks, Category.INPUTS, Category.OTHER)).any():
        chosen = data
    order = np.flatnonzero(chosen)[np.argsort(-blocks["elements"][chosen], kind="stable")]
    pairs = zip(steps.step_of(entries[order]).tolist(), blocks["shape"][order].tolist(), strict=True)
    return [(step, shape) for step, number in dict.fromkeys(pairs) if (shape := steps.shape(number))]


def input_shapes(steps: Steps) -> list[Shape]:
    return list(dict.fromkeys(shape for _, shape in _inputs(steps)))


def sizes_by_step(steps: Steps, batch: BatchSize) -> dict[int, int]:
    """Batches of graphs, batches up to a count of tokens and the last of an epoch have sizes of their own."""
    return {step: batch.own_to(shape) for step, shape in reversed(_inputs(steps))}


def stated_batch_size(size: int, traces: Sequence[Steps]) -> BatchSize:
    largest = (shape for steps in traces for shape in input_shapes(steps)[:1] if size in shape[:2])
    return BatchSize(size, "as stated", next(largest, ()))


def at_failure(batch: BatchSize, failed: Steps) -> BatchSize:
    """The batch of the step that died, if that was larger than those of the whole steps before it."""
    shape = next(iter(input_shapes(failed)), ())
    if prod(shape) <= prod(batch.largest_input) or batch.own_to(shape) == batch.size:
        return batch
    return BatchSize(batch.own_to(shape), f"inferred from the shape {list(shape)}", shape)


class _Activations:
    """The shapes that the forward passes of one step, or of all, allocate, each with its bytes."""

    def __init__(self, steps: Steps, step: int | None) -> None:
        blocks = steps.blocks[of_category(steps.blocks, Category.ACTIVATIONS)]
        if (own := steps.step_of(blocks["born"]) == step).any():
            blocks = blocks[own]
        blocks = blocks[~steps.named(blocks["kernel"], operators.CASTS)]  # Those of weights would mislead.
        sizes = sums_by(blocks["shape"], blocks["bytes"][:, LIKELY])
        self.sizes = {shape: float(size) for number, size in sizes.items() if (shape := steps.shape(number))}
        computed = blocks["shape"][~steps.named(blocks["operation"], operators.COPIES)]
        self.computed = set(map(steps.shape, np.unique(computed).tolist())) & self.sizes.keys()
        """Not copied. A copy has any layout, such as attention's queries, keys and values in one tensor."""
        recurrent = blocks["shape"][steps.named(blocks["operation"], operators.RECURRENT)]
        shapes_there = map(steps.shape, np.unique(recurrent).tolist())
        self.states = [shape for shape in shapes_there if len(shape) == 3 and shape[0] <= _MOST_LAYERS]
        """Of recurrent layers, as (layers, batch, width)."""

    def share(self, test: Callable[[Shape], bool]) -> float:
        return sum(size for shape, size in self.sizes.items() if test(shape)) / sum(self.sizes.values())

    def divided_by(self, size: int) -> float:
        return self.share(lambda shape: any(length % size == 0 for length in shape[:-1] or shape))

    def leading_dimensions(self) -> dict[int, Shape]:
        """The commonest, with the largest shape that has each. Rows may be merged in a matrix."""
        shapes = sorted(self.computed or self.sizes)
        shapes = [shape for shape in shapes if len(shape) > 2] or shapes
        found: dict[int, Shape] = {}
        for shape in sorted(shapes, key=lambda shape: -self.sizes[shape])[:3]:
            found.setdefault(shape[0], shape)
        return found


def infer_batch_size(steps: Steps, other: Steps | None = None) -> BatchSize:
    """`other` is the same program at another batch size."""
    by_step, inputs = _inputs(steps), input_shapes(steps)
    step, largest = by_step[0] if by_step else (None, ())
    made = _Activations(steps, step)
    for own, theirs in zip(inputs, input_shapes(other) if other else (), strict=False):
        differ = [one for one, its in zip(own, theirs, strict=False) if one != its]
        if len(differ) == 1 and len(own) == len(theirs):
            return BatchSize(differ[0], "the dimension in which the two recordings' inputs differ", largest)
    if not made.sizes:
        raise NotPredictable(f"the traced step has no shapes that show its batch size; {_STATE_IT}")
    candidates: dict[int, Shape] = {}
    for shape in (shape for own, shape in by_step if own == step):
        for size in shape[:2]:
            candidates.setdefault(size, shape)
    # An input may be a slice of a data set, or a view of something flat.
    for size, shape in made.leading_dimensions().items():
        candidates.setdefault(size, shape)
    best = max(map(made.divided_by, candidates))
    if best < _NEARLY_ALL / 2:
        raise NotPredictable(f"no dimension runs through the step as a batch would; {_STATE_IT}")

    def evidence(size: int) -> tuple[float, ...]:
        """The strongest kind first. Images, attention and recurrent states have one layout for all users."""
        rows = prod(candidates[size][:2])
        return (
            made.divided_by(size) >= _NEARLY_ALL * best,
            round(
                made.share(lambda shape: len(shape) > 3 and shape[0] == size and shape in made.computed), 1
            ),
            -round(made.share(lambda shape: len(shape) > 2 and shape[-2:] == (size, size)), 1),
            any(shape[1] == size for shape in made.states),
            made.share(lambda shape: size in shape[:-1] or shape[0] % rows == 0) >= _NEARLY_ALL * best,
            all(size in shape or (len(shape) == 1 and shape[0] % size == 0) for shape in inputs),
            candidates[size] in inputs,
            candidates[size][0] == size,
        )

    size = max(candidates, key=evidence)
    return BatchSize(size, f"inferred from the shape {list(candidates[size])}", largest)
