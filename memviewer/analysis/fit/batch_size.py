"""Which dimension of the model's inputs is the batch."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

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


def input_shapes(steps: Steps) -> list[Shape]:
    """Of the calls of the model that train, or of all if none does. A view has the shape of its base."""
    calls = steps.model_calls
    training = calls[steps.trace.has(Mode.GRAD_ENABLED, calls)] if len(steps.backward_moments) else calls
    entries, passed = steps.inputs
    blocks = steps.blocks[passed[np.isin(entries, training)]]
    blocks = blocks[blocks["elements"] > 1]
    # The pass with the largest inputs counts: the last batch of an epoch is often smaller.
    blocks = blocks[np.argsort(-blocks["elements"], kind="stable")]
    data = blocks[of_category(blocks, Category.INPUTS, Category.OTHER)]
    return list(
        dict.fromkeys(filter(None, map(steps.shape, (data if len(data) else blocks)["shape"].tolist())))
    )


class _Activations:
    """The shapes that forward passes allocate, each with its bytes."""

    def __init__(self, steps: Steps) -> None:
        blocks = steps.blocks[of_category(steps.blocks, Category.ACTIVATIONS)]
        blocks = blocks[~steps.named(blocks["kernel"], operators.CASTS)]  # Those of weights would mislead.
        numbers, which = np.unique(blocks["shape"], return_inverse=True)
        sizes = np.bincount(which, blocks["bytes"][:, LIKELY], len(numbers)).tolist()
        shapes = zip(map(steps.shape, numbers.tolist()), sizes, strict=True)
        self.sizes: dict[Shape, float] = {shape: size for shape, size in shapes if shape}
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
        shapes = [shape for shape in self.sizes if len(shape) > 2] or list(self.sizes)
        found: dict[int, Shape] = {}
        for shape in sorted(shapes, key=lambda shape: -self.sizes[shape])[:3]:
            found.setdefault(shape[0], shape)
        return found


def infer_batch_size(steps: Steps, other: Steps | None = None) -> BatchSize:
    """`other` is the same program at another batch size."""
    inputs, made = input_shapes(steps), _Activations(steps)
    for own, theirs in zip(inputs, input_shapes(other) if other else (), strict=False):
        differ = [one for one, its in zip(own, theirs, strict=False) if one != its]
        if len(differ) == 1 and len(own) == len(theirs):
            return BatchSize(differ[0], "the dimension in which the two recordings' inputs differ")
    if not made.sizes:
        raise NotPredictable(f"the traced step has no shapes that show its batch size; {_STATE_IT}")
    candidates: dict[int, Shape] = {}
    for shape in inputs:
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
            round(made.share(lambda shape: len(shape) > 3 and shape[0] == size), 1),
            -round(made.share(lambda shape: len(shape) > 2 and shape[-2:] == (size, size)), 1),
            any(shape[1] == size for shape in made.states),
            made.share(lambda shape: size in shape[:-1] or shape[0] % rows == 0) >= _NEARLY_ALL * best,
            all(size in shape or (len(shape) == 1 and shape[0] % size == 0) for shape in inputs),
            candidates[size] in inputs,
            candidates[size][0] == size,
        )

    size = max(candidates, key=evidence)
    return BatchSize(size, f"inferred from the shape {list(candidates[size])}")
