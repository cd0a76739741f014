"""The room that a device has for tensors, and whether rewritten steps fit into it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from memviewer.analysis.allocator.facts import device_facts, device_rows
from memviewer.analysis.allocator.ledger import BLUR, device_total, readings
from memviewer.analysis.allocator.model import AllocatorModel, OutOfMemory
from memviewer.analysis.fit.step import Floats
from memviewer.analysis.fit.timeline import Timeline
from memviewer.analysis.peak.traces import CPU
from memviewer.store.core.run import Run
from recorder.format.caching import MIB, SMALL_BLOCK, SMALL_SEGMENT, Settings, round_up

_USUAL_CONTEXT = 1024 * MIB
"""What a context, its libraries and the driver are taken to need where the recording does not say."""
_MOST_REPLAYED = 10_000
"""Events. Of a longer step only the largest blocks are replayed, and the rest count by their sum."""
_PACKING = 1.05
"""Reserved over allocated bytes, for the blocks that are not replayed."""


class Room(NamedTuple):
    capacity_bytes: int
    outside_bytes: int
    """What the allocator cannot have: the context, the driver's part, other processes and any set limit."""
    outside_is_measured: bool
    settings: Settings | None
    """None on the CPU, where tensors are simply added up."""
    is_recorded: bool = False
    """It is the device that the run had."""

    @property
    def bytes(self) -> int:
        return self.capacity_bytes - self.outside_bytes


def room_of(run: Run, process: int, device: str, memory: int | None) -> Room | None:
    """`memory` is that of another device, which this process would have to itself."""
    if device == CPU:
        return None if memory is None else Room(memory, 0, True, None)
    facts, seen = device_facts(run, process, device), readings(run, process, device)
    capacity = device_total(run, process, device) or facts.capacity
    if capacity is None:
        return None if memory is None else Room(memory, _USUAL_CONTEXT, False, facts.settings)
    driver = capacity - (facts.capacity or capacity)
    sharp = seen.blur <= BLUR  # The others would promise room that is not there.
    outside = int(seen.beyond[sharp][-1]) if sharp.any() else None
    failed = device_rows(run, "ooms", process, device)[-1:]
    failed = failed[(failed["free_bytes"] >= 0) & (failed["reserved_bytes"] >= 0)]
    for free, reserved, limit in failed[["free_bytes", "reserved_bytes", "limit_bytes"]].tolist():
        outside = capacity - min(free + reserved, limit if limit > 0 and memory is None else capacity)
    if memory is not None and len(own := seen.outside[sharp & ~np.isnan(seen.outside)]):
        outside = int(own[-1]) + driver
    if outside is None:
        least = 0 if memory else int(seen.beyond.max(initial=0))
        return Room(memory or capacity, max(least, _USUAL_CONTEXT), False, facts.settings, memory is None)
    return Room(memory or capacity, outside, True, facts.settings, memory is None)


class Replay(NamedTuple):
    reserved_bytes: int
    rounding_bytes: int
    """By how much the peak of allocated bytes lies above that of the requests."""


def replay(timeline: Timeline, sizes: Floats, settings: Settings, limit: float = 1 << 60) -> Replay | None:
    """Through the model of the caching allocator. None if that runs out within `limit`."""
    many = timeline.allocates.sum() > _MOST_REPLAYED // 2
    replayed = sizes > max(SMALL_BLOCK, np.sort(sizes)[-_MOST_REPLAYED // 2] if many else 0)
    rest = round_up(int(_PACKING * timeline.levels(sizes * ~replayed).max(initial=0)), SMALL_SEGMENT)
    model, addresses, given = AllocatorModel(settings, int(limit) - rest, oldest_first=True), {}, sizes.copy()
    events = replayed[timeline.block_of]
    try:
        for number, allocates in np.stack([timeline.block_of, timeline.allocates], 1)[events].tolist():
            if allocates:
                addresses[number] = model.allocate(int(sizes[number]))
                given[number] = model.blocks[addresses[number]][0]
            else:
                model.free(addresses[number])
    except OutOfMemory:
        return None
    rounding = timeline.levels(given).max(initial=0) - timeline.levels(sizes).max(initial=0)
    return Replay(model.peak_reserved + rest, int(rounding)) if rest <= limit else None
