"""An allocator's segments and blocks at one moment."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from memviewer.store.allocator.fold import Ints
from memviewer.store.allocator.ranges import merged_ranges, within
from memviewer.store.core.memory import unknown_rows
from memviewer.store.core.tables import Rows
from recorder.format.allocator import EXPANDABLE, SMALL, Action

FREE, ALLOCATED, PENDING = 0, 1, 2
"""A block's `state`. A pending block was freed, but another stream still uses it."""

SEGMENT = np.dtype(
    [
        ("address", "i8"),
        ("size", "i8"),
        ("used", "i8"),  # bytes in blocks that are not free
        ("stream", "i8"),
        ("pool", "u4"),  # a text number; 0 is the default pool
        ("small", "?"),
        ("expandable", "?"),
        ("stack", "u4"),
    ]
)
BLOCK = np.dtype(
    [
        ("address", "i8"),
        ("size", "i8"),
        ("requested", "i8"),
        ("state", "i1"),
        ("segment", "i4"),  # a row of `segments`
        ("stack", "u4"),
        ("step", "i8"),  # with `time`: when it was allocated
        ("time", "f8"),
        ("order", "i4"),  # its rank by age, oldest first, as far as that is known
        ("category", "i1"),  # an index into `recorder.format.objects.CATEGORIES`
        ("storage", "i4"),  # a row of `storages`
    ]
)
_NO_BLOCK = np.array((0, 0, 0, FREE, 0, 0, -1, np.nan, -1, -1, -1), BLOCK)


@dataclass(frozen=True)
class State:
    """Both arrays are sorted by address, and the blocks tile the segments. Unknown is -1 or NaN.

    On `cpu` a segment is an address range, and a free block is "free or not a tensor".
    """

    device: str
    segments: Rows
    blocks: Rows
    storages: Rows
    """Rows of the table `storages`, with the shape, dtype and holder of blocks."""
    step: int | None = None
    time: float | None = None
    event: int | None = None
    sample: int | None = None
    """The deep sample that this is, or that `storages` are from."""
    guessed: bool = False
    """Categories were guessed from the stacks, as a snapshot knows nothing of tensors."""

    @property
    def reserved_bytes(self) -> int:
        return int(self.segments["size"].sum())

    @property
    def allocated_bytes(self) -> int:
        return int(self.blocks["size"][self.blocks["state"] == ALLOCATED].sum())

    @property
    def largest_free_block_bytes(self) -> int:
        return int(self.blocks["size"][self.blocks["state"] == FREE].max(initial=0))

    def find(self, address: int) -> int | None:
        """The row of the block that covers an address."""
        row = int(np.searchsorted(self.blocks["address"], address, "right")) - 1
        return row if row >= 0 and address < self.blocks["address"][row] + self.blocks["size"][row] else None


def tile(content: Rows) -> tuple[Rows, Rows]:
    """The segments and blocks of a folded state, with the gaps filled by free blocks."""
    is_segment = content["action"] == Action.SEGMENT
    live = np.flatnonzero(~is_segment)
    age = np.argsort(content["address"][live], kind="stable")
    used = content.take(live[age])
    start, size = np.ascontiguousarray(used["address"]), np.ascontiguousarray(used["size"])
    segments = _covering(_segments(content.compress(is_segment)), start, start + size)
    home = _homes(segments, start)
    segments["used"] = np.bincount(home, size, len(segments))

    # A gap runs from a segment's start or a block's end to the next block's start or the segment's end.
    gap_start = np.sort(np.concatenate([segments["address"], start + size]), kind="stable")
    gap_stop = np.sort(np.concatenate([start, segments["address"] + segments["size"]]), kind="stable")
    gap_start, gap_size = gap_start[gap_stop > gap_start], (gap_stop - gap_start)[gap_stop > gap_start]

    blocks = np.repeat(_NO_BLOCK, len(start) + len(gap_start))
    taken, free = blocks[: len(start)], blocks[len(start) :]
    free["address"], free["size"], free["segment"] = gap_start, gap_size, _homes(segments, gap_start)
    for name in ("address", "size", "stack", "step", "time"):
        taken[name] = used[name]
    taken["requested"] = np.where(used["requested"] < 0, size, used["requested"])
    taken["state"] = np.where(used["action"] == Action.PENDING_BLOCK, PENDING, ALLOCATED)
    taken["segment"], taken["order"] = home, age
    return segments, blocks.take(np.argsort(np.concatenate([start, gap_start]), kind="stable"))


def _homes(segments: Rows, addresses: Ints) -> Ints:
    """The segment of each address. Both are in order."""
    firsts = np.searchsorted(addresses, segments["address"])
    return np.repeat(np.arange(len(segments)), np.diff(firsts, append=len(addresses)))


def _segments(rows: Rows) -> Rows:
    rows = rows.take(np.argsort(rows["address"]))
    segments = np.zeros(len(rows), SEGMENT)
    for name in ("address", "size", "stream", "pool", "stack"):
        segments[name] = rows[name]
    kind = np.maximum(rows["kind"], 0)
    segments["small"], segments["expandable"] = kind & SMALL != 0, kind & EXPANDABLE != 0
    return segments


def _covering(segments: Rows, start: Ints, stop: Ints) -> Rows:
    """The segments, or where blocks lie outside them as on `cpu`, ranges that cover both."""
    ends = segments["address"] + segments["size"]
    outside = ~within(start, stop, segments["address"], ends)
    if not outside.any():
        return segments
    first, last = merged_ranges(
        np.concatenate([segments["address"], start[outside]]), np.concatenate([ends, stop[outside]])
    )
    ranges = np.zeros(len(first), SEGMENT)
    ranges["address"], ranges["size"] = first, last - first
    return ranges


def untile(state: State) -> Rows:
    """The reverse of `tile`."""
    segments, blocks = state.segments, state.blocks[state.blocks["state"] != FREE]
    content = unknown_rows("allocator_events", len(segments) + len(blocks))
    of_segments, of_blocks = content[: len(segments)], content[len(segments) :]
    for name in ("address", "size", "stack"):
        of_segments[name], of_blocks[name] = segments[name], blocks[name]
    of_segments["action"], of_segments["pool"] = Action.SEGMENT, segments["pool"]
    of_segments["kind"] = segments["small"] * SMALL + segments["expandable"] * EXPANDABLE
    of_segments["stream"], of_blocks["stream"] = segments["stream"], segments["stream"][blocks["segment"]]
    of_blocks["action"] = np.where(blocks["state"] == PENDING, Action.PENDING_BLOCK, Action.BLOCK)
    of_blocks["requested"] = blocks["requested"]
    return content
