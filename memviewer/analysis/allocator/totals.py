"""The last known state of each CUDA device, and its peaks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from memviewer.analysis.allocator.facts import device_facts, known
from memviewer.analysis.allocator.fragmentation import Fragmentation, fragmentation
from memviewer.analysis.allocator.ledger import Ledger, last_ledger, state_ledger
from memviewer.store.allocator import Allocator, allocators
from memviewer.store.core.run import Run


@dataclass(frozen=True)
class DeviceTotals:
    """One device's last state and peaks. None is unknown."""

    process: int
    name: str
    """As `cuda:0`."""
    model: str | None
    capacity_bytes: int | None
    reserved_bytes: int | None
    allocated_bytes: int | None
    segments: int | None
    largest_free_block_bytes: int | None
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    peak_exact: bool
    """False when the peaks are lower bounds, as those of a snapshot whose trace starts late."""
    retries: int | None
    ledger: Ledger
    fragmentation: Fragmentation | None
    pinned_host_bytes: int | None
    """Of its process, in use or cached."""


def devices(run: Run) -> list[DeviceTotals]:
    found = {(one.process, one.device): one for one in allocators(run) if one.device != "cpu"}
    listed = {
        (process, run.text(device))
        for process, device in run.table("devices")[["process", "device"]].tolist()
    }
    keys = sorted(listed | found.keys(), key=lambda key: (key[0], len(key[1]), key[1]))
    return [totals for key in keys if (totals := _totals(run, key[0], key[1], found.get(key)))]


def _totals(run: Run, process: int, device: str, allocator: Allocator | None) -> DeviceTotals | None:
    def column(name: str, since: float = -np.inf, points: int | None = 64) -> list[float]:
        series = run.series(
            "device_steps", name, process, device, between=(since, np.inf), axis="time", points=points
        )
        return [*series.low.tolist(), *series.high.tolist()]

    state = allocator.last() if allocator else None
    times = run.series("device_steps", "reserved_bytes", process, device, points=64).time
    last = {
        name: column(name, times[-1], None)[-1:] if len(times) else []
        for name in ("reserved_bytes", "allocated_bytes")
    }
    reserved, allocated = (known(values[0]) if values else None for values in last.values())
    ledger = last_ledger(run, process, device)
    # A run that was killed has counters from after its last deep sample.
    current = state is not None and (ledger is None or (state.step or 0) >= (ledger.step or 0))
    if state is not None and current:
        reserved, allocated, ledger = (
            state.reserved_bytes,
            state.allocated_bytes,
            state_ledger(run, process, state),
        )
    if ledger is None:
        return None

    peaks = [
        column("peak_bytes") + column("allocated_bytes"),
        column("peak_reserved_bytes") + column("reserved_bytes"),
    ]
    exact = min(column("peak_exact"), default=0) == 1
    if allocator is not None and allocator.trace is not None:
        series = allocator.trace.series(points=1)
        peaks = [[*peaks[0], series.allocated_high[0]], [*peaks[1], series.reserved_high[0]]]
        exact |= run.kind == "snapshot" and not len(allocator.trace.content(0, before=True))
    facts = device_facts(run, process, device)
    return DeviceTotals(
        process=process,
        name=device,
        model=facts.model,
        capacity_bytes=ledger.capacity_bytes or facts.capacity,
        reserved_bytes=reserved,
        allocated_bytes=allocated,
        segments=len(state.segments) if state else None,
        largest_free_block_bytes=state.largest_free_block_bytes if state else None,
        peak_allocated_bytes=known(max([*peaks[0], -1 if allocated is None else allocated])),
        peak_reserved_bytes=known(max([*peaks[1], -1 if reserved is None else reserved])),
        peak_exact=exact,
        retries=known(max(column("retries"), default=-1)),
        ledger=ledger,
        fragmentation=fragmentation(run, process, state) if state else None,
        pinned_host_bytes=known(
            np.append(-1, run.series("pinned_steps", "reserved_bytes", process, points=2000).high)[-1]
        ),
    )
