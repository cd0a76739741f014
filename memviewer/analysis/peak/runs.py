"""The peak of each process and device of a run."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memviewer.analysis.peak.anatomy import Anatomy, StepPhase
from memviewer.analysis.peak.blocks import blocks_of, with_mapped_weights
from memviewer.analysis.peak.guesses import guessed_anatomy
from memviewer.analysis.peak.modules import Modules
from memviewer.analysis.peak.phases import PHASES, phases
from memviewer.analysis.peak.shares import shares
from memviewer.analysis.peak.stacks import StackIndex
from memviewer.analysis.peak.traces import CPU, StepTrace, traces_of
from memviewer.store.allocator import allocators
from memviewer.store.core.run import Run, Series
from recorder.format.traced import PROBE_NAME, EventKind, Mode

_NEARLY = 0.995
_WELL_KNOWN = 0.02
"""A peak with more than this part in unlisted blocks gives way to a better known one, if nearly as high."""
_MINOR_DEVICE = 0.1
_SMALLEST = 64 << 10


class _Moment(NamedTuple):
    level: int
    finished: bool
    """Its step was traced to the end, so the fate of its blocks is known."""
    place: int
    """Of its trace."""
    step: int
    moment: int


class _Traced(NamedTuple):
    anatomies: list[Anatomy]
    highest: dict[tuple[int, str], int]


def anatomies(run: Run) -> list[Anatomy]:
    """One for each process and device that was traced, the largest first."""
    found = [
        replace(one, run_peak_bytes=max(tensor_peak(run, one.process, one.device) or 0, one.bytes))
        for one in _traced(run).anatomies
    ]
    return sorted(found, key=lambda one: (-one.bytes, one.process, one.device))


def leading(found: list[Anatomy]) -> list[Anatomy]:
    """Of `anatomies`, those to tell of: for each kind of device the largest, unless it is a minor one."""
    first: dict[str, Anatomy] = {}
    for one in found:
        first.setdefault(one.device.partition(":")[0], one)
    if len(first) > 1 and CPU in first and first[CPU].phase is None:
        del first[CPU]  # A model that is built on the CPU and then moved to a GPU only passes through.
    least = max(_SMALLEST, _MINOR_DEVICE * max((one.bytes for one in first.values()), default=0))
    return [one for one in first.values() if one.bytes >= least]


def tensor_peak(run: Run, process: int, device: str = CPU) -> int | None:
    """The most bytes in tensors at any time of the run. On the CPU, mapped files and shared memory count."""
    peak = max(_traced(run).highest.get((process, device), -1), counted_peak(run, process, device))
    return peak if peak >= 0 else None


def counted_peak(run: Run, process: int, device: str) -> int:
    """The same from the counters alone, or -1."""
    if device != CPU:
        return int(run.series("device_steps", "peak_bytes", process, device, points=64).high.max(initial=-1))
    peaks = (run.series("steps", c, process, points=64).high for c in ("tensor_bytes", "tensor_peak_bytes"))
    return int(np.concatenate([*peaks, run.table("mapped_steps", process)["peak_bytes"]]).max(initial=-1))


def with_mapped(run: Run, process: int, series: Series) -> Series:
    """A series of `tensor_peak_bytes`, with the CPU tensors that the table `steps` leaves out."""
    rows = run.table("mapped_steps", process)
    if not len(rows):
        return series
    extra = np.append(rows["extra_bytes"], 0)[np.searchsorted(rows["time"], series.time, "right") - 1]
    # A merged point has the time of its first row, and the height of any.
    most = tensor_peak(run, process) or 0
    low, high = (np.minimum(values + extra, most) for values in (series.low, series.high))
    return Series(series.step, series.time, low, high)


def why_missing(run: Run) -> str | None:
    """Why a run that has tensors has no peak to take apart. None if it has one, or no tensors."""
    if _traced(run).anatomies:
        return None
    if run.kind == "snapshot":
        return "the snapshot has no usable history; call torch.cuda.memory._record_memory_history() first"
    if _lacks_hook(run):
        return "the recording holds no traced step, since the allocation hook was not available"
    peaks = (tensor_peak(run, process) or 0 for process in np.unique(run.table("usage")["process"]).tolist())
    if run.tables.length("devices") or any(peak >= _SMALLEST for peak in peaks):
        return "the recording holds no traced step" + (" yet" if run.live else "; record the program again")
    return None


def _lacks_hook(run: Run) -> bool:
    return bool(run.is_text(run.table("gaps")["probe"], "allocations", PROBE_NAME).any())


def _traced(run: Run) -> _Traced:
    guessing = run.kind == "snapshot" or _lacks_hook(run)

    def take_apart() -> _Traced:
        known, stacks = _Traced([], {}), StackIndex(run)
        for process in run.processes() if run.tables.length("traced_events") else ():
            _add_process(known, traces_of(run, process.index), stacks)
        for one in allocators(run) if guessing else ():
            if one.trace is not None and (one.process, one.device) not in known.highest:
                known.anatomies.append(guessed_anatomy(one, one.trace, stacks))
                known.highest[one.process, one.device] = known.anatomies[-1].bytes
        return known

    tables = ("traced_events", "traced_modules", "step_sources", *["allocator_events"] * guessing)
    return run.kept(take_apart, *tables)


def _add_process(known: _Traced, traces: list[StepTrace], stacks: StackIndex) -> None:
    for device in sorted({device for trace in traces for device in trace.devices}):
        moments = [one for place, trace in enumerate(traces) for one in _step_peaks(trace, place, device)]
        moments.sort(reverse=True)
        found = _anatomy(traces[moments[0].place], device, moments[0], stacks)
        if found.unlisted_bytes > _WELL_KNOWN * found.bytes:
            # A trace that began within the step lacks its small blocks. The next step may have them all.
            near = (one for one in moments[1:] if one.level >= _NEARLY * found.bytes and one.finished)
            if (other := max(near, key=lambda one: (one.place, one.step), default=None)) is not None:
                second = _anatomy(traces[other.place], device, other, stacks)
                found = second if 2 * second.unlisted_bytes < found.unlisted_bytes else found
        known.anatomies.append(found)
        known.highest[found.process, device] = moments[0].level


def _step_peaks(trace: StepTrace, place: int, device: str) -> list[_Moment]:
    if device not in trace.devices:
        return []
    moments, levels = trace.levels(device)
    ends = trace.where(EventKind.STEP)
    steps = np.searchsorted(ends, moments)
    found = []
    for step in np.unique(steps).tolist():
        top = int(np.where(steps == step, levels, -1).argmax())
        found.append(_Moment(int(levels[top]), step < len(ends), place, step, int(moments[top])))
    return found


def _anatomy(trace: StepTrace, device: str, peak: _Moment, stacks: StackIndex) -> Anatomy:
    run, at, row = trace.run, np.array([peak.moment]), trace.rows[peak.moment]
    blocks = blocks_of(trace, device, stacks)
    live = blocks[(blocks["born"] <= peak.moment) & (peak.moment < blocks["died"])]
    if device == CPU and (inventory := int(trace.inventory_for(at)[0])) >= 0:
        live = with_mapped_weights(live, trace.mapped(inventory))
    modules = Modules(run, trace.modules)

    failures = trace.on(device, EventKind.FAILED)
    failures = failures[np.searchsorted(trace.where(EventKind.STEP), failures) == peak.step]
    source = next(one.step_source for one in run.processes() if one.index == trace.process)
    phase = PHASES[int(phases(trace, at)[0])]
    return Anatomy(
        process=trace.process,
        device=device,
        step=max(int(row["step"]) + (source != "model"), 1),  # A model's call counts as it begins.
        phase=phase,
        no_grad=phase is StepPhase.FORWARD and _runs_without_grad(trace, peak.moment),
        guessed=False,
        run_peak_bytes=peak.level,
        failed_request_bytes=int(trace.rows["size"][failures[-1]]) if len(failures) else None,
        **shares(run, live, max(peak.level, int(live["size"].sum())), stacks, modules),
    )


def _runs_without_grad(trace: StepTrace, moment: int) -> bool:
    """Also at the last call of a module: a custom autograd function turns grad off for itself alone."""
    entries = trace.where(EventKind.ENTER)
    return not trace.has(Mode.GRAD_ENABLED, np.append(entries[entries <= moment][-1:], moment)).any()
