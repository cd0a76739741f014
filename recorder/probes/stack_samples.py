"""Where the main thread spends its time, from a few looks a second."""

from __future__ import annotations

import threading
from collections import Counter

from ..format import Stack
from ..runtime.frames import OWN_FOLDER, stack_of
from ..runtime.isolation import other_stacks
from ..runtime.unpatched import time
from .base import Host, Probe

_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0


class StackSamples(Probe):
    name = "stack samples"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._counts: Counter[Stack] = Counter()
        self._began = self._written = time.time()

    def on_tick(self, now: float) -> None:
        if stack := _main_stack():
            self._counts[stack] += 1
        # A long run gets fewer rows.
        if now - self._written >= min(max((now - self._began) / 50, _SHORTEST_PAUSE), _LONGEST_PAUSE):
            self._written = now
            self._write()

    def close(self) -> None:
        self._write()

    def _write(self) -> None:
        counts, self._counts = self._counts, Counter()
        if counts:
            self.host.write("stack_samples", *({"stack": stack, "count": n} for stack, n in counts.items()))


def _main_stack() -> Stack:
    frames = other_stacks().get(threading._main_thread.ident or 0)  # type: ignore[attr-defined]
    return stack_of(frames) if frames and not frames[0].f_code.co_filename.startswith(OWN_FOLDER) else ()
