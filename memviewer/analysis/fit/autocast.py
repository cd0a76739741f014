"""The steps as they would be with the forward pass under bfloat16 autocast.

A trace does not say which tensors an operator read. They are taken to be the input of its module, what it
saved for backward, or else the latest result of the same size.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from itertools import groupby

import numpy as np

from memviewer.analysis.fit import operators
from memviewer.analysis.fit.step import LIKELY, NotPredictable, Steps, in_phase, of_category
from memviewer.analysis.peak.anatomy import Category, StepPhase
from memviewer.analysis.peak.blocks import CATEGORIES
from memviewer.analysis.peak.modules import ModuleName
from memviewer.analysis.peak.traces import CPU
from memviewer.store.core.tables import Rows
from recorder.storage.rows import copied

_SOON = 0.01
_UNFOLDED = 1.5
"""Patches that take less than this many times their input are single pixels, which need no copy."""


class _Rewrite:
    def __init__(self, steps: Steps, blocks: Rows) -> None:
        self._steps, self._blocks = steps, copied(blocks)
        self._full = operators.FLOAT32_ON_CPU if steps.device == CPU else operators.FLOAT32_ON_CUDA
        self._unfolds = steps.device == CPU and steps.trace.run.info().get("cpu_lacks_bf16") == "1"
        self._born, self._died, self._elements, self._origin, self._freed_by = (
            blocks[name].tolist() for name in ("born", "died", "elements", "origin", "freed_by")
        )
        self._floats = (blocks["item_bytes"] == 4) & (blocks["elements"] > 1)
        self._is_float = self._floats.tolist()
        self._half = [False] * len(blocks)
        self._latest: dict[int, list[int]] = {}
        """Forward results by their number of elements, the newest last."""
        self._last = -1
        self._streams: dict[int, int] = {}
        """By number of elements: the latest float32 tensor that a sum or a module with parts began from."""
        self._calls: dict[float, tuple[bool, int]] = {}
        """By its end: whether a call computes in bfloat16, and its main input."""
        self._added: list[tuple[int, float, float, float, float, int]] = []
        """The block that each is like, its bytes, birth, death, the call that frees it, and its item size."""
        self._weights: list[tuple[int, int, float, float, float]] = []
        self._read_backward(blocks)
        self._read_modules()

    def _read_backward(self, blocks: Rows) -> None:
        backward = in_phase(blocks, StepPhase.BACKWARD) & ~self._steps.is_forward(blocks)
        self._backward = np.flatnonzero(backward & (blocks["origin"] >= 0))
        freed = np.flatnonzero(blocks["freed_by"] >= 0)
        calls = np.append(blocks["origin"][self._backward], blocks["freed_by"][freed])
        times = np.append(blocks["born"][self._backward], blocks["died"][freed])
        order = np.argsort(times)
        self._backward_end = dict(zip(calls[order].tolist(), times[order].tolist(), strict=True))
        self._backward_start = dict(
            zip(calls[order[::-1]].tolist(), times[order[::-1]].tolist(), strict=True)
        )
        made = self._backward
        self._last_made = dict(
            zip(blocks["origin"][made].tolist(), blocks["born"][made].tolist(), strict=True)
        )
        trains = backward & (of_category(blocks, Category.GRADIENTS) | blocks["weight_like"])
        self._trains = set(blocks["origin"][trains].tolist())
        self._saved: dict[float, list[int]] = {}
        for number in freed[self._floats[freed] & ~backward[freed]].tolist():
            if self._origin[number] != self._freed_by[number]:
                self._saved.setdefault(self._freed_by[number], []).append(number)

    def _read_modules(self) -> None:
        steps = self._steps
        entries, passed = steps.inputs
        self._passed = [
            (e, b) for e, b in zip(entries.tolist(), passed.tolist(), strict=True) if self._is_float[b]
        ]
        self._entered = steps.trace.rows["module"][[entry for entry, _ in self._passed]].tolist()
        self._containers = {caller for caller, _ in steps.callers.values()}
        owned: Counter[ModuleName | None] = Counter()
        for module, size in zip(steps.parameters["module"].tolist(), steps.parameters["bytes"], strict=True):
            owned[steps.modules.find(module)] += size[LIKELY]
        gradients = self._blocks["module"][of_category(self._blocks, Category.GRADIENTS)]
        trained = {steps.modules.find(number) for number in np.unique(gradients).tolist()} - {None}
        self._trained = {number for number in steps.callers if steps.modules.find(number) in trained}
        self._owned = {number: owned[steps.modules.find(number)] for number in steps.callers}

    def run(self) -> Rows:
        steps, blocks = self._steps, self._blocks
        forward = steps.is_forward(blocks) & of_category(blocks, Category.ACTIVATIONS, Category.TEMPORARIES)
        numbers = np.flatnonzero(forward & self._floats & (blocks["origin"] >= 0)).tolist()
        names = {one: steps.operator(one) for one in np.unique(blocks["operation"]).tolist()}
        operations, modules = blocks["operation"].tolist(), blocks["module"].tolist()
        told, module_input = 0, {}
        for end, group in groupby(numbers, self._origin.__getitem__):
            made = list(group)
            while told < len(self._passed) and self._passed[told][0] < end:
                (entry, number), module = self._passed[told], self._entered[told]
                if not told or self._passed[told - 1][0] != entry:
                    module_input[module] = number
                self._note_input(number, module)
                told += 1
            module = modules[made[0]]
            given = module_input.get(module, -1) if module not in self._containers else -1
            self._call(end, names[operations[made[0]]], made, module, given)
        self._convert_backward()
        return self._result()

    def _note_input(self, number: int, module: int) -> None:
        known = self._latest.setdefault(self._elements[number], [])
        if known[-1:] != [number]:
            known.append(number)
        self._last = number
        if module in self._containers and not self._half[number]:
            self._streams[self._elements[number]] = number

    def _source(self, made: list[int]) -> int:
        """The latest live result with the size of one of these, or else the latest of all."""
        born = self._born[made[0]]
        for number in made:
            known = self._latest.get(self._elements[number], [])
            while known and self._died[known[-1]] < born:
                known.pop()
            if known:
                return known[-1]
        return self._last

    def _call(self, end: float, name: str, made: list[int], module: int, given: int) -> None:
        result = max(reversed(made), key=self._elements.__getitem__)
        saved = self._saved.get(end, [])
        if name in operators.AUTOCAST_LOWERS:
            half = True
            source = given if given >= 0 else saved[0] if saved else self._last
            keeps = name not in operators.WITH_WEIGHTS or self._is_trained(end, module) or source in saved
            self._cast([source, *saved], made, True, keeps)
            if name in operators.WITH_WEIGHTS:
                self._cast_weights(end, made, module, source)
            if name in operators.CONVOLUTIONS and self._unfolds:
                self._unfold(end, made[-1], module, source)
        else:
            source = given if given >= 0 else self._source(made)
            half = source >= 0 and self._half[source] and name not in operators.MADE_ANEW
            if half and name == "cross_entropy_loss" and self._steps.device != CPU:
                self._widen_for_loss(result, end)
            elif half and name in self._full:
                half = False
                self._cast([source], made, False, source in saved)
            elif name in operators.SUMS or (
                name == "mul" and self._owned.get(module) and module not in self._containers
            ):
                stream = self._streams.get(self._elements[result], -1)
                joined = name == "mul" or (stream >= 0 and self._died[stream] > self._born[result])
                if half and joined:
                    half = False
                    if self._steps.device == CPU:
                        self._cast([source], made, False, False)
                if not half:
                    self._streams[self._elements[result]] = result
        self._calls[end] = half, source
        for number in made:
            self._half[number] = half
            self._latest.setdefault(self._elements[number], []).append(number)
        self._last = made[-1] if name in operators.AUTOCAST_LOWERS else result

    def _is_trained(self, end: float, module: int) -> bool:
        return end in self._trains or module in self._trained

    def _widen_for_loss(self, result: int, end: float) -> None:
        """On CUDA a cross-entropy takes its logarithms in bfloat16, and picks from a float32 copy of them."""
        size, start = 4 * self._elements[result], self._backward_start.get(end, end + 2 * _SOON)
        self._added.append((result, size, end - _SOON, start - _SOON, end, 4))
        if end in self._backward_start:
            self._added.append((result, size, start - 2 * _SOON, start + _SOON, -1, 4))

    def _cast(self, sources: list[int], made: list[int], to_half: bool, kept: bool) -> None:
        """Backward then needs the copy, and no longer the tensor itself."""
        end, born = self._origin[made[0]], self._born[made[0]] - _SOON
        for source in dict.fromkeys(sources):
            if source < 0 or self._half[source] == to_half or self._died[source] < born:
                continue
            waits = kept and self._steps.failure is not None and self._died[source] == np.inf
            died = self._backward_end.get(end, np.inf if waits else end) if kept else end
            size = self._elements[source] * (2 if to_half else 4)
            self._added.append(
                (source, size, born, died + _SOON, end if died > end else -1, 2 if to_half else 4)
            )
            if self._freed_by[source] == end:
                self._blocks["died"][source], self._blocks["freed_by"][source] = end + 2 * _SOON, -1

    def _cast_weights(self, end: float, made: list[int], module: int, source: int) -> None:
        size = self._owned.get(module, 0)
        shape = () if size else self._steps.shape(self._blocks["shape"][made[-1]])
        if source >= 0 and len(shape) == 2:  # a tied weight, which another module owns
            size = 4 * shape[1] * self._elements[source] // shape[0]
        self._weights.append((made[0], module, size / 2, end, self._backward_end.get(end, end)))

    def _unfold(self, end: float, result: int, module: int, source: int) -> None:
        """With no kernel for bfloat16, a convolution copies out its input's patches, also in backward."""
        channels = (*self._steps.shape(self._blocks["shape"][result]), 0, 0)[1]
        patch = self._owned.get(module, 0) // 4 // max(channels, 1)
        size = 2 * patch * self._elements[result] / max(channels, 1)
        if source < 0 or size <= _UNFOLDED * 2 * self._elements[source]:
            return
        self._added.append((result, size, self._born[result] - _SOON / 2, end + _SOON / 2, -1, 2))
        if end in self._trains and end in self._last_made:
            start = self._last_made[end]
            self._added.append((result, size, start, start + _SOON, -1, 2))

    def _convert_backward(self) -> None:
        """A gradient is computed in its call's type, and handed on in that of the input it is for."""
        blocks = self._blocks
        ends = sorted(self._calls)
        earlier = np.searchsorted(ends, blocks["origin"][self._backward], "right") - 1
        fixed = (of_category(blocks, Category.GRADIENTS) | blocks["weight_like"]).tolist()
        for number, place in zip(self._backward.tolist(), earlier.tolist(), strict=True):
            if place < 0 or not self._is_float[number]:
                continue
            end, (half, source) = self._origin[number], self._calls[ends[place]]
            over = self._backward_end[end]
            handed = half
            if fixed[number]:
                handed = False
            elif end == ends[place] and source >= 0 and self._elements[source] == self._elements[number]:
                handed = self._half[source] if self._died[number] > over else half
            self._half[number] = handed
            if handed != half:
                size, item = self._elements[number] * (2 if half else 4), 2 if half else 4
                self._added.append((number, size, self._born[number], over + 3 * _SOON, -1, item))
                blocks["born"][number] = min(over + 2 * _SOON, self._died[number])

    def _weight_blocks(self) -> Rows:
        """Autocast casts a trained weight once in a forward pass, and a frozen one at each call."""
        calls, merged = self._steps.model_calls.tolist(), {}
        forward_ends = [*self._steps.backward_moments.tolist(), self._steps.end + 1]
        for like, module, size, end, died in self._weights:
            trained = self._is_trained(end, module) or end not in self._backward_end
            turn = bisect_left(calls, end)
            key = (turn, module, size) if trained else (end, module, size)
            if key not in merged:
                until = min(forward_ends[bisect_left(forward_ends, end)], *calls[turn : turn + 1], np.inf)
                merged[key] = (like, size, end, max(died, until - 0.5) if trained else died, trained)
        likes, sizes, ends, deaths, cached = (
            map(list, zip(*merged.values(), strict=True)) if merged else [[]] * 5
        )
        blocks = self._blocks[np.array(likes, np.int64)]
        blocks["bytes"], blocks["power"], blocks["elements"] = np.reshape(sizes, (-1, 1)), 0, 0
        blocks["born"] -= 2 * _SOON
        blocks["died"], blocks["freed_by"] = np.add(deaths, _SOON), ends
        blocks["weight_like"], blocks["cached"] = True, cached
        blocks["category"] = CATEGORIES.index(Category.ACTIVATIONS)
        return blocks

    def _result(self) -> Rows:
        blocks, weights = self._blocks, self._weight_blocks()
        likes, sizes, born, died, freed_by, items = np.array(self._added, float).reshape(-1, 6).T
        casts = blocks[likes.astype(np.int64)]
        casts["bytes"], casts["born"], casts["died"] = sizes[:, None], born, died
        casts["freed_by"], casts["item_bytes"] = freed_by, items
        casts["origin"] = np.where(freed_by >= 0, freed_by, casts["origin"])
        casts["category"] = np.where(
            freed_by >= 0, *map(CATEGORIES.index, (Category.ACTIVATIONS, Category.TEMPORARIES))
        )
        half = np.array(self._half, bool)
        # A kernel's own buffers shrink with its tensors.
        half_calls = [end for end, (is_half, _) in self._calls.items() if is_half]
        buffers = (blocks["elements"] == 0) & (blocks["power"][:, LIKELY] > 0)
        half |= buffers & np.isin(blocks["origin"], half_calls)
        blocks["bytes"][half] /= 2
        blocks["item_bytes"][half] //= 2
        return copied(blocks, casts, weights)


def with_autocast(steps: Steps, blocks: Rows) -> Rows:
    if steps.uses_autocast:
        raise NotPredictable("the recorded step already runs under autocast")
    parameters = steps.parameters
    sizes = parameters["bytes"][:, LIKELY]
    if 2 * sizes[parameters["item_bytes"] == 4].sum() < sizes.sum():
        raise NotPredictable("most of the weights are not float32, so autocast has nothing to lower")
    return _Rewrite(steps, blocks).run()
