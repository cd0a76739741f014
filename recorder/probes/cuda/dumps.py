"""A dump of the allocator, as layouts."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ...format import UNKNOWN, Stack
from ...format.allocator import EXPANDABLE, SMALL, Action
from ...runtime.frames import OWN_FOLDER, frame_at
from ...runtime.patches import Patch
from ...runtime.unpatched import get_ident
from ..layouts import AllocatorLayout, LayoutEntry
from .devices import torch

_DEEPEST = 64
_dumping: set[int] = set()
"""The threads that are in `take_dump`."""


def accepts(function: Any, keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def can_omit_traces() -> bool:
    return accepts(torch().cuda.memory.memory_snapshot, "include_traces")


def pool_name(identity: Any) -> str:
    return "{},{}".format(*identity) if identity and any(identity) else ""


def without_lazy_inductor(dump: Callable[..., Any], *args: Any) -> Any:
    """To name the frames of a stack, torch looks for `torch._inductor`, and that would import Dynamo."""
    original, refused = vars(torch()).get("__getattr__"), {get_ident()}
    if original is None or "_inductor" in vars(torch()):
        return dump(*args)

    def lookup(name: str) -> Any:
        if name == "_inductor" and get_ident() in refused:
            raise AttributeError(name)
        return original(name)

    try:
        patch = Patch(torch(), "__getattr__", lookup)
        result = dump(*args)
    finally:
        refused.clear()
    patch.remove()
    return result


def take_dump(*, traces: bool = True) -> Dump:
    memory, thread = torch().cuda.memory, get_ident()
    try:
        _dumping.add(thread)
        if traces or not can_omit_traces():
            return Dump(without_lazy_inductor(memory._snapshot))
        return Dump({"segments": without_lazy_inductor(lambda: memory.memory_snapshot(include_traces=False))})
    finally:
        _dumping.discard(thread)


def is_our_dump() -> bool:
    return get_ident() in _dumping


class Dump:
    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw = raw
        self._stacks: dict[tuple[int, ...], Stack] = {}

    def stack(self, frames: Any) -> Stack:
        """Python's frames, without our own. Within a dump, equal frames are one object."""
        if not frames:
            return ()
        identity = tuple(map(id, frames))
        if identity not in self._stacks:
            places = ((frame["filename"], frame["line"], frame["name"]) for frame in frames)
            ours = (place for place in places if _is_python(place[0]) and not place[0].startswith(OWN_FOLDER))
            self._stacks[identity] = tuple(frame_at(*place) for place in ours)[:_DEEPEST]
        return self._stacks[identity]

    def trace(self, device: int) -> list[dict[str, Any]]:
        traces = self.raw.get("device_traces", ())
        return traces[device] if device < len(traces) else []

    def layout(self, device: int) -> AllocatorLayout:
        layout = AllocatorLayout({}, {})
        for segment in self.raw["segments"]:
            if segment["device"] != device:
                continue
            address, stream = segment["address"], segment["stream"]
            kind = SMALL * (segment["segment_type"] == "small") + EXPANDABLE * segment.get("is_expandable", 0)
            pool, stack = pool_name(segment.get("segment_pool_id")), self.stack(segment.get("frames"))
            layout.segments[address] = LayoutEntry(
                Action.SEGMENT, address, segment["total_size"], UNKNOWN, stream, pool, kind, stack
            )
            for block in segment["blocks"]:
                if block["state"] != "inactive":
                    action = Action.BLOCK if block["state"] == "active_allocated" else Action.PENDING_BLOCK
                    stack = self.stack(block.get("frames"))
                    layout.blocks[address] = LayoutEntry(
                        action, address, block["size"], block["requested_size"], stream, stack=stack
                    )
                address += block["size"]
        return layout


def _is_python(file: str) -> bool:
    return not file.endswith((".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".S", "??")) and file != ""
