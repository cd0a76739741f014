"""As which power of the batch size each block grows: from its shape, or from a second recording."""

from __future__ import annotations

from collections import defaultdict
from math import log

import numpy as np

from memviewer.analysis.fit import operators
from memviewer.analysis.fit.batch_size import BatchSize, input_shapes, sizes_by_step
from memviewer.analysis.fit.step import HIGH, LIKELY, PASSING, Shape, Steps, in_phase, of_category
from memviewer.analysis.peak.anatomy import Category, StepPhase
from memviewer.store.allocator.fold import Mask
from memviewer.store.core.tables import Rows
from recorder.format.traced import Mode
from recorder.storage.rows import copied

CONSTANT, LINEAR, SQUARE = (0, 0, 0), (1, 1, 1), (2, 2, 2)
"""Powers: the least, the likely and the most."""
_LIKELY_CONSTANT, _LIKELY_LINEAR, _LIKELY_SQUARE = (0, 0, 1), (0, 1, 1), (1, 2, 2)
_WHOLE = 0.05
"""A measured power that is this near a whole number is taken for it."""


def with_powers(steps: Steps, batch: BatchSize) -> Rows:
    """The blocks of `steps`. Batches of other sizes are taken to change in proportion."""
    blocks, sizes = _with_powers_at(steps, batch.size), sizes_by_step(steps, batch)
    for size in {*sizes.values()} - {batch.size}:
        own = np.isin(steps.step_of(blocks["born"]), [step for step in sizes if sizes[step] == size])
        blocks[own] = _with_powers_at(steps, size)[own]
    return blocks


def _with_powers_at(steps: Steps, batch: int) -> Rows:
    blocks = copied(steps.blocks)
    passing = of_category(blocks, *PASSING) & ~in_phase(blocks, StepPhase.OPTIMIZER)
    shapes = _Shapes(steps, batch)
    numbers, which = np.unique(blocks["shape"], return_inverse=True)
    known = [steps.shape(number) for number in numbers.tolist()]
    blocks["power"] = np.array([shapes.power(shape) for shape in known]).reshape(-1, 3)[which]
    like_weight = np.array([_sorted(shape) in shapes.weights for shape in known], bool)[which]
    has_rows = np.array([shapes.leads_with_batch(shape) for shape in known], bool)[which]
    blocks["weight_like"] = passing & like_weight & ~(has_rows & _could_be_rows(steps, blocks))
    blocks["power"][like_weight & has_rows & in_phase(blocks, StepPhase.BACKWARD)] = _LIKELY_LINEAR
    blocks["power"][blocks["weight_like"]] = CONSTANT
    pairwise = np.array([shapes.may_be_pairwise(shape) for shape in known], bool)[which]
    _follow_pairs(steps, blocks, pairwise & passing & ~blocks["weight_like"], shapes)

    # A data set is passed in by slices. One batch that is used again and again is passed in whole.
    whole_batch = np.array([batch in shape[:2] for shape in known], bool)[which]
    lasting = in_phase(blocks, None) | ((blocks["born"] < 0) & np.isinf(blocks["died"]))
    data = of_category(blocks, Category.INPUTS) & (lasting | ~has_rows)
    constant = ~passing | ((data | lasting) & ~whole_batch) | _other_batches(steps, blocks, batch)
    constant |= steps.is_product_workspace(blocks)
    blocks["power"][constant] = CONSTANT
    _size_scratch(blocks, ~constant & (blocks["elements"] == 0), steps.parameters)
    casts = steps.named(blocks["kernel"], operators.CASTS) & (blocks["item_bytes"] == 2)
    blocks["cached"] = blocks["weight_like"] & casts & in_phase(blocks, StepPhase.FORWARD)
    return blocks


def _sorted(shape: Shape) -> Shape:
    return tuple(sorted(length for length in shape if length > 1))


class _Shapes:
    def __init__(self, steps: Steps, batch: int) -> None:
        self.batch, blocks = batch, steps.blocks
        self.weights = {_sorted(steps.shape(one)) for one in np.unique(steps.parameters["shape"]).tolist()}
        self.weights.discard(())
        self.lengths: set[int] = set()
        """The inputs' other dimensions, such as the length of a sequence."""
        for shape in input_shapes(steps):
            if batch in shape:
                self.lengths.update(shape[: shape.index(batch)] + shape[shape.index(batch) + 1 :])
            elif len(shape) == 1 and shape[0] % batch == 0:
                self.lengths.add(shape[0] // batch)
        self.widths = {length for shape in self.weights for length in shape}
        products = steps.named(blocks["kernel"], frozenset({"addmm"})) & steps.is_forward(blocks)
        results = map(steps.shape, np.unique(blocks["shape"][products]).tolist())
        self.rows = {batch, 2 * batch} | {shape[0] for shape in results if shape and shape[0] % batch == 0}
        """Counts of rows that a layer has seen: the batch, or the batch times a length."""

    def leads_with_batch(self, shape: Shape) -> bool:
        return bool(shape) and (shape[0] in self.rows or self.batch in shape[:-1])

    def power(self, shape: Shape) -> tuple[int, int, int]:
        lengths = [length for length in shape if length > 1]
        if not lengths:
            return CONSTANT
        if self.leads_with_batch(shape):
            return LINEAR
        if not any(length % self.batch == 0 for length in lengths):
            # A flat buffer, or the rows that a mask chose, may follow the batch without being a multiple.
            unexplained = lengths[0] not in self.widths | self.lengths and len(lengths) <= 2
            return _LIKELY_LINEAR if unexplained else CONSTANT
        if len(lengths) <= 2 and lengths[0] in self.lengths:  # positions, or a mask for all of the batch
            return _LIKELY_CONSTANT
        return LINEAR if len(lengths) > 1 else _LIKELY_LINEAR

    def may_be_pairwise(self, shape: Shape) -> bool:
        """One number, or one vector, for each pair of rows."""
        lengths = [length for length in shape if length > 1]
        return self.batch > 1 and 2 <= len(lengths) <= 3 and {*lengths[:2]} <= self.rows


def _could_be_rows(steps: Steps, blocks: Rows) -> Mask:
    """For blocks that have both a weight's shape and a batch's: which are the batch's."""
    trace, freed = steps.trace, np.isfinite(blocks["died"])
    accumulated = np.zeros(len(blocks), bool)
    nodes = trace.rows["node"][blocks["died"][freed].astype(np.int64)]
    accumulated[freed] = steps.named(nodes, frozenset({"torch::autograd::AccumulateGrad"}))
    # Autocast casts an operator's weights before its input.
    casts = np.flatnonzero(steps.named(blocks["kernel"], operators.CASTS) & steps.is_forward(blocks))
    earlier = casts[:-1][np.diff(blocks["origin"][casts]) == 0]
    accumulated[earlier] = True
    return ~accumulated


def _follow_pairs(steps: Steps, blocks: Rows, candidates: Mask, shapes: _Shapes) -> None:
    """A block such as [batch, batch] is square if the latest result of its size that it can stem from is."""
    forward, inputs = steps.is_forward(blocks), of_category(blocks, Category.INPUTS)
    for elements in np.unique(blocks["elements"][candidates & forward]).tolist():
        alike = np.flatnonzero((blocks["elements"] == elements) & ~blocks["weight_like"])
        alike = alike[of_category(blocks[alike], *PASSING)]
        made = alike[forward[alike] | inputs[alike]]
        power, last_death = LINEAR, -1.0
        for number in made.tolist():
            block = blocks[number]
            operator, kernel = steps.operator(block["operation"]), steps.operator(block["kernel"])
            shape = _sorted(steps.shape(block["shape"]))
            if operator in operators.WITH_WEIGHTS or not candidates[number] or inputs[number]:
                power = LINEAR
            elif (kernel in ("mm", "bmm") and len(shape) == 2) or (
                last_death < block["born"] and operator not in operators.COPIES and kernel != "bmm"
            ):
                explained = not (shapes.widths | shapes.lengths).isdisjoint(shapes.rows.intersection(shape))
                power = _LIKELY_SQUARE if explained else SQUARE
            last_death = max(last_death, block["died"])
            if power != LINEAR:
                blocks["power"][number] = power
        # A gradient has the shape of an input, which was made before the call.
        later = alike[~forward[alike] & (blocks["origin"][alike] >= 0)]
        sources = made[np.maximum(np.searchsorted(blocks["origin"][made], blocks["origin"][later]) - 1, 0)]
        square = blocks["power"][sources, HIGH] == 2
        blocks["power"][later[square]] = blocks["power"][sources[square]]


def _other_batches(steps: Steps, blocks: Rows, batch: int) -> Mask:
    """The blocks of an evaluation that has a batch size of its own."""
    calls, (entries, passed) = steps.model_calls, steps.inputs
    if not len(calls) or not len(steps.backward_moments):
        return np.zeros(len(blocks), bool)
    shapes = blocks["shape"][passed]
    fits = np.isin(shapes, [one for one in np.unique(shapes).tolist() if batch in steps.shape(one)[:2]])
    own = (
        ~steps.trace.has(Mode.GRAD_ENABLED, calls) & np.isin(calls, entries) & ~np.isin(calls, entries[fits])
    )
    latest = np.searchsorted(calls, blocks["born"]) - 1
    without_grad = ~steps.trace.has(Mode.GRAD_ENABLED, np.maximum(blocks["born"], 0).astype(np.int64))
    found: Mask = (latest >= 0) & own[latest] & without_grad & in_phase(blocks, StepPhase.FORWARD)
    found[passed[np.isin(entries, calls[own])]] = True
    return found


def _size_scratch(blocks: Rows, scratch: Mask, parameters: Rows) -> None:
    """A kernel's own buffer follows the batch if it is the size of a tensor that does."""
    sizes = blocks["bytes"][:, LIKELY]
    tensors = np.isin(sizes, sizes[(blocks["elements"] > 0) & (blocks["power"][:, LIKELY] == 1)])
    weights = np.isin(sizes, np.append(parameters["bytes"][:, LIKELY], sizes[blocks["weight_like"]]))
    kept = of_category(blocks, Category.ACTIVATIONS, Category.INPUTS)
    choices = [(tensors & weights, _LIKELY_LINEAR), (weights, CONSTANT), (tensors | kept, LINEAR)]
    blocks["power"][scratch] = _LIKELY_CONSTANT
    for chosen, power in choices[::-1]:
        blocks["power"][scratch & chosen] = power


def measure_powers(steps: Steps, blocks: Rows, other: Steps, ratio: float) -> float:
    """Set the powers of `blocks` from a recording whose batch is `ratio` times as large.

    Returns the part of the step's bytes that has a counterpart there.
    """
    theirs = {key[1:]: numbers for key, numbers in _by_place(other).items()}
    matched = total = 0.0
    for key, own in _by_place(steps).items():
        sizes = blocks["bytes"][own, LIKELY]
        total += sizes.sum()
        if len(counterparts := theirs.get(key[1:], [])) == len(own):
            powers = np.log(other.blocks["bytes"][counterparts, LIKELY] / sizes) / log(ratio)
            whole = np.abs(powers - powers.round()) <= _WHOLE
            ranges = np.stack([np.floor(powers), powers, np.ceil(powers)], axis=1)
            blocks["power"][own] = np.maximum(np.where(whole[:, None], powers.round()[:, None], ranges), 0)
            matched += sizes.sum()
    return matched / total if total else 0.0


def _by_place(steps: Steps) -> dict[tuple[object, ...], list[int]]:
    """Passing blocks in order, by step, operator, kernel and module."""
    blocks = steps.blocks
    chosen = np.flatnonzero(
        of_category(blocks, *PASSING) & (blocks["born"] >= 0) & (blocks["bytes"][:, 0] > 0)
    )
    places = steps.step_of(blocks["born"][chosen]).tolist()
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    rows = blocks[chosen][["phase", "operation", "kernel", "module", "item_bytes"]].tolist()
    for number, at, row in zip(chosen.tolist(), places, rows, strict=True):
        groups[(at, *row)].append(number)
    named: dict[tuple[object, ...], list[int]] = {}
    for (at, phase, operation, kernel, module, item_bytes), numbers in groups.items():
        names = steps.operator(operation), steps.operator(kernel), steps.modules.find(module)
        named.setdefault((at, phase, *names, item_bytes), []).extend(numbers)
    return named
