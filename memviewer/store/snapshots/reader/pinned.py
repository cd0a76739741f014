"""Pinned host memory over time, from a snapshot's `host_segments` and `host_traces`."""

from __future__ import annotations

from array import array
from typing import Any

PINNED_COLUMNS = ("time_us", "allocated", "reserved")

# What an action adds to the allocated and to the reserved bytes, in units of its size.
_SIGNS = {"alloc": (1, 0), "free_requested": (-1, 0), "segment_alloc": (0, 1), "segment_free": (0, -1)}


def pinned_history(segments: Any, trace: Any) -> array[int]:
    """Rows of `PINNED_COLUMNS`, oldest first. With no usable trace, the final totals alone, at time 0."""
    allocated = sum(int(segment.get("allocated_size", 0)) for segment in segments)
    reserved = sum(int(segment.get("total_size", 0)) for segment in segments)
    if not 0 <= allocated <= reserved:
        raise ValueError("more pinned memory is allocated than reserved")
    final = [(0, allocated, reserved)] if segments else []
    rows = []
    for event in reversed(trace):
        if signs := _SIGNS.get(event["action"]):
            rows.append((event.get("time_us", 0), allocated, reserved))
            allocated -= signs[0] * event["size"]
            reserved -= signs[1] * event["size"]
            if not 0 <= allocated <= reserved:  # The trace was trimmed or filtered.
                rows = []
                break
    return array("q", (value for row in rows[::-1] or final for value in row))
