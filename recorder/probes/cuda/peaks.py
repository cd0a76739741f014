"""Per-step peaks, without changing the peaks that the program reads.

The allocator has one set of peaks. To get a step's, we reset it; so the two functions through which torch
reads and resets it are wrapped, to give the program the peaks that it would have seen without us.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime.patches import Patch, uncompiled

Counters = dict[Any, Any]
_PAIRS = (
    ("_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    ("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
)


def _raise_peaks(counters: Counters, earlier: Counters | None) -> Counters:
    for key, old in (earlier or {}).items():
        if type(old) is not dict or (new := counters.get(key)) is None:
            continue
        if "all" not in old and "peak" not in old:
            _raise_peaks(new, old)
            continue
        # This runs at every step, and a call for each of the thirty counters would treble its time.
        for was, now in zip(old.values(), new.values(), strict=False) if "all" in old else ((old, new),):
            if was["peak"] > now["peak"]:
                now["peak"] = was["peak"]
    return counters


class Peaks:
    def __init__(self, bindings: Any) -> None:
        """`bindings` is `torch._C`."""
        self._read, self._reset = (getattr(bindings, name) for name in _PAIRS[0])
        self._theirs: dict[int, Counters] = {}
        """By device: the peaks that we have reset since the program last did."""
        self._ours: dict[int, Counters] = {}
        """And those that the program has reset since we last did."""
        self._resets = 0
        """Changes just before and just after the program resets its peaks."""
        self._closed = False
        self._patches: list[Patch] = []
        uncompiled(_raise_peaks)  # torch was not yet imported when it was defined
        for read, reset in _PAIRS:
            if hasattr(bindings, read) and hasattr(bindings, reset):
                self._patches.append(Patch(bindings, read, self._reading(getattr(bindings, read))))
                self._patches.append(Patch(bindings, reset, self._resetting(getattr(bindings, reset))))

    def take(self, device: int, *, restart: bool) -> tuple[Counters, int, int]:
        """The counters, and the peaks of allocated and reserved bytes since the last restart."""
        resets, counters = self._resets, self._read(device)
        both = (counters, self._ours.get(device, counters))
        allocated = max(one["allocated_bytes"]["all"]["peak"] for one in both)
        reserved = max(one["reserved_bytes"]["all"]["peak"] for one in both)
        if restart:
            theirs = _raise_peaks(counters, self._theirs.get(device))
            # The program's threads must not wait for a lock. So its peaks are saved before they are reset,
            # and neither is done if it has just reset them itself.
            if resets == self._resets:
                self._theirs[device] = theirs
                self._reset(device)
                self._ours.pop(device, None)
        return counters, allocated, reserved

    def _reading(self, original: Callable[[int], Counters]) -> Callable[[int], Counters]:
        return uncompiled(lambda device: _raise_peaks(original(device), self._theirs.get(device)))

    def _resetting(self, original: Callable[[int], None]) -> Callable[[int], None]:
        @uncompiled
        def reset(device: int) -> None:
            self._resets += 1
            self._ours[device] = _raise_peaks(self._read(device), self._ours.get(device))
            original(device)
            self._resets += 1
            self._theirs.pop(device, None)
            if self._closed:
                self.close()

        return reset

    def close(self) -> None:
        """The allocator's peaks cannot be set, so the wrappers stay until the program next resets them."""
        self._closed = True
        while self._patches and not self._theirs:
            self._patches.pop().remove()

    def forget(self) -> None:
        self._theirs = {}
        self.close()
