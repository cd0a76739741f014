"""The peak of a recorded program under a set of changes, with the range that we stand behind."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memviewer.analysis.allocator.facts import device_facts
from memviewer.analysis.fit import autocast, bias_sums, checkpointing, optimizers, scaling, unfinished
from memviewer.analysis.fit.batch_size import BatchSize, at_failure, infer_batch_size, stated_batch_size
from memviewer.analysis.fit.device import Room, replay, room_of
from memviewer.analysis.fit.recordings import Baseline, RecordedSteps
from memviewer.analysis.fit.step import (
    HIGH,
    LIKELY,
    LOW,
    PASSING,
    Floats,
    NotPredictable,
    Steps,
    alive_at,
    of_category,
)
from memviewer.analysis.fit.timeline import Timeline
from memviewer.analysis.peak.anatomy import Category, StepPhase
from memviewer.analysis.peak.blocks import CATEGORIES
from memviewer.analysis.peak.phases import PHASES
from memviewer.analysis.peak.traces import CPU
from memviewer.common.units import format_bytes
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Rows

# What the rewrites miss, as parts of the bytes that a step makes and frees. docs/fit.md has the measurements.
_BATCH_ERROR, _CHECKPOINT_ERROR, _AUTOCAST_ERROR, _OPTIMIZER_ERROR = 0.02, 0.08, 0.15, 0.02
_LEAST_ERROR = 0.005
"""Of the whole peak."""
_LARGEST_STAGING = 32 << 20
_LARGEST_BATCH = 1 << 24
_MOST_REPLAYS, _STRIDE = 12, 0.015
"""Where fragmentation rules out a batch size, one that is smaller by this part is tried, then twice that."""
_MOSTLY_MATCHED, _MOSTLY_VISIBLE = 0.5, 0.1


@dataclass(frozen=True)
class Changes:
    batch_size: int | None = None
    accumulate: bool = False
    """Gradients are summed over several of those batches."""
    checkpoint: tuple[str, ...] = ()
    """Classes of modules."""
    bf16: bool = False
    optimizer: str | None = None
    """A key of `OPTIMIZERS`."""


@dataclass(frozen=True)
class Prediction:
    """Sizes are the bytes of tensors, as the recorded peak counts them."""

    changes: Changes
    peak_bytes: int
    low_bytes: int
    high_bytes: int | None
    """None for a step that died where nothing shows how much of it was left."""
    phase: StepPhase | None
    fits: bool | None
    """None without a capacity, and where only a part of the range fits."""
    reserved_bytes: int | None
    """What a GPU's allocator would take, if it fits."""


class _Peak(NamedTuple):
    bytes: float
    beyond: float
    """The part of them that is in no block of the timeline."""
    timeline: Timeline
    event: int
    baseline: Baseline


class Predictor:
    def __init__(
        self,
        run: Run,
        second: Run | None = None,
        batch_size: int | None = None,
        memory: int | None = None,
        place: tuple[int, str] | None = None,
    ) -> None:
        """`second` is the same program at another batch size. `place` is a process and a device."""
        self.recorded = RecordedSteps(run, place)
        self._second = RecordedSteps(second, None) if second else None
        self._stated = batch_size
        self.room: Room | None = room_of(run, self.recorded.process, self.recorded.device, memory)
        self._timelines: dict[Changes, list[Timeline]] = {}

    @cached_property
    def _batch(self) -> BatchSize | str:
        """Or the reason why it is unknown."""
        main, failed = self.recorded.main, self.recorded.failed
        if self._stated:
            return stated_batch_size(self._stated, [main, failed or main])
        try:
            batch = infer_batch_size(main, self._second.main if self._second else None)
        except NotPredictable as reason:
            return str(reason)
        return at_failure(batch, failed) if failed else batch

    @property
    def batch(self) -> BatchSize | None:
        return None if isinstance(self._batch, str) else self._batch

    @cached_property
    def _blocks(self) -> list[Rows]:
        batch = self.batch or BatchSize(1, "unknown")
        found = [scaling.with_powers(steps, batch) for steps in self.recorded.parts]
        if self._second is not None and self.batch:
            main, other = self.recorded.main, self._second.main
            ratio = infer_batch_size(other, main).size / infer_batch_size(main, other).size
            if ratio == 1:
                raise NotPredictable(f"both recordings have a batch size of {batch.size:,}")
            parts = zip(self.recorded.parts, found, strict=True)
            matched = max(scaling.measure_powers(steps, own, other, ratio) for steps, own in parts)
            if matched < _MOSTLY_MATCHED:
                raise NotPredictable(
                    "the two recordings run other operators, so more than the batch size differs"
                )
        return found

    def classes(self) -> list[str]:
        return sorted({name for steps in self.recorded.parts for name in checkpointing.called_classes(steps)})

    def timelines(self, changes: Changes) -> list[Timeline]:
        """One for each part of the recording. They hold for every batch size."""
        key = replace(changes, batch_size=None)
        if key not in self._timelines:
            self._check(key)
            parts = zip(self.recorded.parts, self._blocks, strict=True)
            self._timelines[key] = [Timeline(steps, self._rewritten(steps, own, key)) for steps, own in parts]
        return self._timelines[key]

    def _check(self, changes: Changes) -> None:
        blocks = self.recorded.main.blocks
        if changes.checkpoint and (unknown := sorted(set(changes.checkpoint) - set(self.classes()))):
            known = ", ".join(self.classes()) or "none"
            raise NotPredictable(f"no module of the class {unknown[0]} ran; the classes that did are {known}")
        if changes.checkpoint and not self.recorded.trains:
            raise NotPredictable("the traced step builds no graph, so checkpointing has nothing to save")
        passing = blocks["bytes"][:, LIKELY] * of_category(blocks, *PASSING)
        hidden = passing[blocks["compiled"] | (blocks["operation"] == 0)].sum()
        if (changes.checkpoint or changes.bf16) and hidden > _MOSTLY_VISIBLE * passing.sum():
            raise NotPredictable("the step's operators are hidden, as by torch.compile; record it uncompiled")

    def _rewritten(self, steps: Steps, blocks: Rows, changes: Changes) -> Rows:
        if steps.device != CPU:
            blocks = bias_sums.with_staging(steps, blocks)
        if changes.bf16:
            blocks = autocast.with_autocast(steps, blocks)
        if changes.checkpoint:
            blocks = checkpointing.checkpointed(steps, blocks, frozenset(changes.checkpoint))
        if changes.optimizer:
            blocks = optimizers.with_optimizer(steps, blocks, changes.optimizer)
        if changes.accumulate:
            blocks = optimizers.with_accumulation(steps, blocks)
        if steps.failure is not None:
            return unfinished.completed(steps, blocks, changes.optimizer)
        # Where a later step went higher, the state is already in the untraced bytes.
        went_on = self.recorded.step_count > 1 and not self.recorded.untraced_bytes
        return optimizers.as_a_later_step(steps, blocks) if went_on else blocks

    def ratio(self, changes: Changes) -> float:
        if changes.batch_size is None:
            return 1.0
        if isinstance(self._batch, str):
            raise NotPredictable(self._batch)
        return changes.batch_size / self._batch.size

    def _error(self, changes: Changes) -> float:
        errors = (
            (self.ratio(changes) != 1, _BATCH_ERROR),
            (changes.checkpoint, _CHECKPOINT_ERROR),
            (changes.bf16, _AUTOCAST_ERROR),
            (changes.optimizer or changes.accumulate, _OPTIMIZER_ERROR),
        )
        return float(np.hypot.reduce([0.0, *(error for made, error in errors if made)]))

    def _peak(self, changes: Changes, case: int) -> _Peak:
        """Without what a GPU's allocator adds to large blocks."""
        ratio, error, found = self.ratio(changes), self._error(changes) * (case - LIKELY), []
        for timeline, baseline in zip(self.timelines(changes), self.recorded.baselines, strict=True):
            sizes = timeline.sizes(ratio, case)
            levels = timeline.levels(sizes)
            passing = timeline.levels(sizes * timeline.passes)
            beyond = baseline.unlisted_bytes + self.recorded.untraced(passing, case)
            beyond += error * passing + np.sign(error) * _LEAST_ERROR * levels
            if case == HIGH:
                beyond += self._unseen_buffers(changes, timeline, sizes)
            top = int((levels + beyond).argmax())
            found.append(_Peak(float(levels[top] + beyond[top]), float(beyond[top]), timeline, top, baseline))
        return max(found, key=lambda peak: peak.bytes)

    def _unseen_buffers(self, changes: Changes, timeline: Timeline, sizes: Floats) -> float:
        """Those that kernels may take after the change, and did not need before."""
        if self.recorded.device == CPU:
            # Depending on the processor, a product in bfloat16 takes a float32 buffer of a weight's size.
            return float(timeline.steps.parameters["bytes"][:, LIKELY].max(initial=0)) * changes.bf16
        # Other sums over many rows than those for a bias also stage their parts in a buffer.
        gradients = sizes[
            of_category(timeline.blocks, Category.TEMPORARIES) & (timeline.blocks["power"][:, LIKELY] > 0)
        ]
        return min(2.1 * float(gradients.max(initial=0)), _LARGEST_STAGING) * (self.ratio(changes) > 1)

    def _replay(self, changes: Changes, case: int, peak: _Peak) -> int | None:
        """The reserved bytes, or None if the room does not suffice."""
        assert self.room and self.room.settings
        ratio, beyond = self.ratio(changes), max(peak.beyond, 0)
        found = [
            replay(one, one.sizes(ratio, case), self.room.settings, self.room.bytes - beyond)
            for one in self.timelines(changes)
        ]
        return round(max(one.reserved_bytes for one in found if one) + beyond) if all(found) else None

    def _surely_fits(self, changes: Changes, exactly: bool = True) -> bool:
        """Without `exactly`, fragmentation is left out."""
        assert self.room
        peak = self._peak(changes, HIGH)
        if self.recorded.open_ended or peak.bytes > self.room.bytes:
            return False
        cases = (HIGH, LIKELY) if exactly and self.room.settings else ()
        return all(self._replay(changes, case, peak) is not None for case in cases)

    @property
    def has_pairs(self) -> bool:
        """Whether the step compares the samples of a batch with each other."""
        return any((blocks["power"][:, LIKELY] > 1.5).any() for blocks in self._blocks)

    def likely_bytes(self, changes: Changes) -> float:
        """Quicker than `predict`, for comparing changes."""
        return self._peak(changes, LIKELY).bytes

    def predict(self, changes: Changes) -> Prediction:
        low, peak, high = (self._peak(changes, case) for case in (LOW, LIKELY, HIGH))
        roundings = [peak.baseline.rounding_bytes] * 3
        if self.recorded.device != CPU and self._error(changes):
            settings = device_facts(self.recorded.run, *self.recorded.place).settings
            replayed = replay(peak.timeline, peak.timeline.sizes(self.ratio(changes)), settings)
            rounding = replayed.rounding_bytes if replayed else 0
            roundings = [0, rounding, max(rounding, peak.baseline.rounding_bytes)]
        least, likely, most = (
            round(one.bytes + more) for one, more in zip((low, peak, high), roundings, strict=True)
        )
        fits = reserved = None
        if self.room:
            reserved = self._replay(changes, LIKELY, peak) if self.room.settings else None
            failed = self.recorded.died and not self._error(changes) and self.room.is_recorded
            fits = False if failed or least > self.room.bytes else self._surely_fits(changes) or None
        phase = PHASES[peak.timeline.blocks["phase"][peak.timeline.block_of[peak.event]]]
        top = None if self.recorded.open_ended else max(most, likely)
        return Prediction(changes, likely, min(least, likely), top, phase, fits, reserved)

    def largest_batch_size(self, changes: Changes) -> int:
        """The largest for which the high end of the range fits. 0 if not even one sample surely does."""
        if self.room is None:
            raise NotPredictable("the capacity is unknown; give it with --memory")
        if self.recorded.open_ended:
            raise NotPredictable("the run died in a forward pass of unknown length; record a smaller batch")

        def fails(size: int, exactly: bool = False) -> bool:
            return not self._surely_fits(replace(changes, batch_size=size), exactly)

        limit = 2
        while not fails(limit):
            if (limit := 4 * limit) > _LARGEST_BATCH:
                raise NotPredictable("hardly any of the step's memory depends on the batch size")
        size = bisect_left(range(1, limit + 1), True, key=fails)
        for attempt in range(_MOST_REPLAYS):
            if not size or not fails(size, exactly=True):
                return size
            size -= max(int(size * _STRIDE * 2 ** (attempt // 3)), 1)
        return 0

    def why_no_batch_fits(self, changes: Changes) -> str | None:
        """None unless even the low end of the range for one sample is too much."""
        if self.room is None or self.batch is None:
            return None
        smallest = replace(changes, batch_size=1)
        least, _, timeline, event, _ = self._peak(smallest, LOW)
        if least <= self.room.bytes:
            return None
        sizes = timeline.sizes(self.ratio(smallest), LOW)
        live = alive_at(timeline.blocks, timeline.times[event])
        parts = np.bincount(timeline.blocks["category"][live], sizes[live], len(CATEGORIES))
        named = [
            f"{CATEGORIES[at].label} {format_bytes(parts[at])}"
            for at in np.argsort(-parts)
            if parts[at] > least / 20
        ]
        return (
            f"No batch size fits: even one sample needs at least {format_bytes(least)} ({', '.join(named)}), "
            f"and there is room for {format_bytes(max(self.room.bytes, 0))}."
        )
