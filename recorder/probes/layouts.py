"""An allocator's segments and blocks as rows: in full, or as differences between deep samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..format import UNKNOWN, Stack
from ..format.allocator import Action
from .base import Receipt, Sample


class LayoutEntry(NamedTuple):
    """A segment or a live block. `action` is SEGMENT, BLOCK or PENDING_BLOCK."""

    action: int
    address: int
    size: int
    requested: int = UNKNOWN
    stream: int = 0
    pool: str = ""
    kind: int = 0
    stack: Stack = ()
    first_step: int = UNKNOWN


class AllocatorLayout(NamedTuple):
    """Entries by address."""

    segments: dict[int, LayoutEntry]
    blocks: dict[int, LayoutEntry]

    def entries(self) -> Iterator[LayoutEntry]:
        yield from self.segments.values()
        yield from self.blocks.values()


def event_row(entry: LayoutEntry, **columns: Any) -> dict[str, Any]:
    """The entry as a row of `allocator_events`."""
    row = entry._asdict()
    row["step"] = row.pop("first_step")
    return row | columns


def state_rows(device: str, layout: AllocatorLayout, opening: Action) -> list[dict[str, Any]]:
    """A full state for `allocator_events`. `opening` is BEGIN or RESTATE."""
    rows = [event_row(entry, device=device, time=float("nan")) for entry in layout.entries()]
    return [{"device": device, "action": opening}, *rows]


class Differences:
    """Adds the layouts of one device to deep samples."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._last = AllocatorLayout({}, {})
        self._last_sample = 0
        self._receipt = Receipt()
        self._rows_since_full = 0

    def add(self, sample: Sample, layout: AllocatorLayout) -> None:
        """The layout is kept, and must not be changed afterwards."""
        entries = [
            *_changes(self._last.segments, layout.segments, Action.SEGMENT_FREE),
            *_changes(self._last.blocks, layout.blocks, Action.FREE),
        ]
        self._rows_since_full += len(entries) + 1
        if not self._receipt.written or self._rows_since_full > 2 * sum(map(len, layout)):
            entries, self._rows_since_full = list(layout.entries()), 0
            sample.add("allocator_samples", device=self._device, action=Action.RESTATE)
        else:
            sample.add(
                "allocator_samples", device=self._device, action=Action.CHANGES, address=self._last_sample
            )
        for entry in entries:
            sample.add("allocator_samples", device=self._device, **entry._asdict())
        self._last, self._last_sample, self._receipt = layout, sample.number, sample.receipt


def _changes(
    old: dict[int, LayoutEntry], new: dict[int, LayoutEntry], removal: Action
) -> Iterator[LayoutEntry]:
    yield from (
        LayoutEntry(removal, address, entry.size) for address, entry in old.items() if address not in new
    )
    yield from (entry for address, entry in new.items() if old.get(address) != entry)
