"""The traces of a recording that predictions start from, and what they leave out of its peak."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memviewer.analysis.fit import unfinished
from memviewer.analysis.fit.step import HIGH, LIKELY, LOW, PASSING, Floats, NotPredictable, Steps, of_category
from memviewer.analysis.fit.timeline import Timeline
from memviewer.analysis.peak import Category, why_missing
from memviewer.analysis.peak.runs import counted_peak
from memviewer.analysis.peak.stacks import StackIndex
from memviewer.analysis.peak.traces import CPU, StepTrace, all_traces
from memviewer.store.allocator.fold import successors
from memviewer.store.core.run import Run
from recorder.format.timeline import Ending
from recorder.format.traced import EventKind
from recorder.storage.rows import taken

LONG_TRACE = 100_000
"""Events."""
_HIGHEST_TRACES = 2
"""These count beside the first trace. One may be of training, and one of evaluation."""


class Baseline(NamedTuple):
    """The peak of steps as they were recorded."""

    passing_bytes: float
    """In activations, temporaries and inputs."""
    rounding_bytes: int
    unlisted_bytes: float
    """In no block that the trace lists."""


def _baseline(steps: Steps) -> Baseline:
    timeline = Timeline(steps, steps.blocks)
    levels = timeline.levels(sizes := timeline.sizes(1))
    top = int(levels.argmax())
    passing = timeline.levels(sizes * of_category(timeline.blocks, *PASSING))[top]
    rounding = steps.rounding_at(timeline.times[top])
    return Baseline(float(passing), rounding, float(steps.recorded_peak - levels[top] - rounding))


def _thinned(trace: StepTrace, device: str) -> StepTrace:
    """Of a long trace whose last step is its highest, drop what the steps before made and freed again."""
    ends = trace.where(EventKind.STEP)
    if len(trace.rows) < LONG_TRACE or len(ends) < 2 or len(trace.where(EventKind.FAILED)):
        return trace
    first, last = trace.loop_start, ends[-2]
    moments, levels = trace.levels(device)
    if not last < moments[levels.argmax()] < ends[-1]:
        return trace
    kept = np.ones(len(trace.rows), bool)
    kept[trace.where(EventKind.NODE)] = False
    moments = trace.where(EventKind.ALLOC, EventKind.FREE)
    moments = moments[(first < moments) & (moments < last)]
    following = successors(trace.rows["address"][moments])
    freed = (trace.kinds[moments] == EventKind.ALLOC) & (following >= 0)
    kept[moments[freed]] = kept[moments[following[freed]]] = False
    kept[: first + 1] = kept[last:] = True
    return replace(trace, rows=taken(trace.rows, kept))


class RecordedSteps:
    def __init__(self, run: Run, place: tuple[int, str] | None) -> None:
        """`place` is a process and a device. The default has the largest peak, on a GPU if one was used."""
        found = all_traces(run)
        chosen = (one for one in run.processes() if not place or one.index == place[0])
        by_process = {one: found.get(one.index, []) for one in chosen}
        peaks = [
            (device != CPU, int(trace.levels(device)[1].max()), process.index, device, process)
            for process, traces in by_process.items()
            for trace in traces
            for device in trace.devices
            if not place or device == place[1]
        ]
        if not peaks:
            reason = "a snapshot has no shapes or modules" if run.kind == "snapshot" else why_missing(run)
            raise NotPredictable(f"{run.name} has no step to change: {reason or 'it holds no traced step'}")
        _, traced_peak, self.process, self.device, process = max(peaks, key=lambda peak: peak[:2])
        self.run, self.place, ended = run, (self.process, self.device), process.ended
        self.step_count = process.steps
        traces = [_thinned(one, self.device) for one in by_process[process] if self.device in one.devices]
        if not any(trace.rows["operation"].any() for trace in traces):
            raise NotPredictable(f"{run.name} names no operators, without which sizes cannot be told apart")
        failure, stacks = self._failure(traces[-1]) if ended != Ending.EXIT else None, StackIndex(run)
        every = [Steps(one, self.device, stacks, failure if one is traces[-1] else None) for one in traces]
        self.failed = every[-1] if failure is not None else None
        self.died = failure is not None or ended == Ending.OOM
        """The step that needed most was not finished, so figures are lower bounds."""
        highest = sorted(every[1:], key=lambda one: -one.trace.levels(self.device)[1].max(initial=0))
        self.parts = [one for one in (every[0], *highest[:_HIGHEST_TRACES]) if self._is_whole(one, ended)]
        if not self.parts:
            raise NotPredictable(f"{run.name} has no step that was traced from its beginning to its end")
        self.main = max(self.parts, key=lambda one: (bool(len(one.backward_moments)), one.recorded_peak))
        self.trains = any(len(one.trace.where(EventKind.NODE)) for one in self.parts)
        self.open_ended = self.main.failure is not None and unfinished.is_open_ended(self.main)
        self.peak_bytes = max(traced_peak, counted_peak(run, *self.place))
        self._needed = max(self.peak_bytes, self.failed.recorded_peak if self.failed else 0)

    def _failure(self, trace: StepTrace) -> int | None:
        failed = trace.on(self.device, EventKind.FAILED)
        survived = len(failed) and (trace.where(EventKind.STEP) > failed[-1]).any()
        return int(failed[-1]) if len(failed) and not survived else None

    @staticmethod
    def _is_whole(steps: Steps, ended: Ending) -> bool:
        if steps.start is None or steps.failure is not None:
            return steps.start is not None
        backward = steps.backward_moments
        return bool((steps.step_ends > (backward[0] if len(backward) else 0)).any() or ended == Ending.EXIT)

    @cached_property
    def baselines(self) -> list[Baseline]:
        """One for each part."""
        return [_baseline(steps) for steps in self.parts]

    @cached_property
    def untraced_bytes(self) -> int:
        """By how much the run's peak lies above all whole steps that were traced."""
        return max(self._needed - max(steps.recorded_peak for steps in self.parts), 0)

    @cached_property
    def _untraced_shares(self) -> tuple[float, float]:
        """That, and the most that a step which died may have gone on to need, over the passing bytes."""
        top = max(range(len(self.parts)), key=lambda at: self.parts[at].recorded_peak)
        share = self.untraced_bytes / max(self.baselines[top].passing_bytes, 1)
        if self.failed is None or not len(self.main.backward_moments):
            return share, share

        def largest(steps: Steps, last_step: bool) -> float:
            blocks = steps.blocks[of_category(steps.blocks, Category.ACTIVATIONS, Category.INPUTS)]
            blocks = blocks[np.isinf(blocks["died"]) == last_step]
            return float(blocks["bytes"][:, LIKELY].max(initial=0))

        # Its inputs may have been larger than those of the whole steps before it.
        before = largest(self.main, last_step=False)
        return share, max(share, largest(self.failed, last_step=True) / before - 1 if before else 0)

    def untraced(self, passing: Floats, case: int) -> Floats:
        """What to add to levels with these passing bytes. It may follow them, or not change at all."""
        likely, most = self._untraced_shares
        if case == LOW:
            return np.minimum(likely * passing, self.untraced_bytes)
        if case == HIGH:
            return np.maximum(most * passing, self.untraced_bytes)
        return likely * passing if likely <= 1 else np.full(len(passing), float(self.untraced_bytes))
