"""Our allocator model, with a history and dumps in torch's layout, for tests of the snapshot readers.

It can only agree with the model, so it is no evidence of what torch does. The tests in tests/gpu are.
"""

import sys
import time
from collections import deque
from functools import cache

from memviewer.analysis.allocator.model import AllocatorModel, OutOfMemory


@cache
def _frame(filename, line, name):
    return {"filename": filename, "line": line, "name": name}


def _frames():
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename != __file__:
            frames.append(_frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
    return frames


class Device:
    def __init__(self, settings, ring, capacity=1 << 40, old=False):
        """The history keeps the last `ring` events. `old` means torch 2.1."""
        self.old, self.stream, self._stacks = old, 0, True
        self.model = AllocatorModel(settings, oldest_first=not old)
        self.model.limit, self.model.on_change = capacity, self._on_change
        self._ring, self._live, self._pending = deque(maxlen=ring), {}, set()

    def _log(self, action, size, stream, frames=(), **more):
        stamp = {} if self.old else {"time_us": time.time_ns() // 1000}
        self._ring.append(
            {"action": action, "size": size, "stream": stream, "frames": list(frames), **more, **stamp}
        )

    def _on_change(self, action, address, size, pool):
        self._log(action.name.lower(), size, pool.stream, addr=address)

    def allocate(self, request, private=False):
        frames = _frames() if self._stacks else []
        try:
            address = self.model.allocate(request, self.stream, private)
        except OutOfMemory:
            rounded, free = self.model.settings.block_size(request), self.model.limit - self.model.reserved
            self._log("oom", rounded, self.stream, frames, device_free=free)
            raise RuntimeError("CUDA out of memory") from None
        self._live[address] = request, frames
        self._log("alloc", request, self.stream, frames, addr=address)
        return address

    def free(self, address, wait=False):
        """With `wait`, as after `record_stream`: the block stays until `complete`."""
        self._pending.add(address)
        stream = self.model.blocks[address][1].pool.stream
        self._log("free_requested", self._live[address][0], stream, addr=address)
        if not wait:
            self.complete(address)

    def complete(self, address):
        (_, segment), (request, _) = self.model.blocks[address], self._live.pop(address)
        self._pending.remove(address)
        self.model.free(address)
        self._log("free_completed", request, segment.pool.stream, addr=address)

    def record(self, enabled, context, max_entries, clear):
        """As torch's `_record_memory_history`. Without a `context`, events have no stacks."""
        self._stacks = bool(context)
        self._ring = deque(() if clear else self._ring, maxlen=max_entries if enabled == "all" else 1)

    def take_trace(self):
        trace = list(self._ring)
        self._log("snapshot", sum(size for size, _ in self.model.blocks.values()), 0, addr=0)
        return trace

    def segments(self):
        listed = []
        for segment in sorted(self.model.segments.values(), key=lambda one: one.address):
            sizes = {start: end - start for start, end in segment.free.items()}
            sizes |= {address: size for address, (size, home) in self.model.blocks.items() if home is segment}
            end = None
            for address in sorted(sizes):
                if address != end:  # each mapped run is listed as a segment of its own
                    listed.append(self._segment(segment, address))
                end = address + sizes[address]
                listed[-1]["total_size"] += sizes[address]
                listed[-1]["blocks"].append(self._block(address, sizes[address]))
        return listed

    def _segment(self, segment, address):
        return {
            "device": 0,
            "address": address,
            "total_size": 0,
            "stream": segment.pool.stream,
            "segment_type": "small" if segment.pool.small else "large",
            "segment_pool_id": segment.pool.private or (0, 0),
            "is_expandable": segment.expandable,
            "frames": [],
            "blocks": [],
        }

    def _block(self, address, size):
        request, frames = self._live.get(address, (12345, []))  # on a free block, a leftover
        state = (
            "active_pending_free"
            if address in self._pending
            else "active_allocated"
            if address in self._live
            else "inactive"
        )
        return {"address": address, "size": size, "requested_size": request, "state": state, "frames": frames}
