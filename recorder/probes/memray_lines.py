"""The lines of native allocations, through memray. Only on request: it costs up to twice the step time."""

from __future__ import annotations

import queue
from collections import Counter
from typing import Any

from ..format import Stack
from ..runtime.frames import OWN_FOLDER, frame_at
from ..runtime.unpatched import os, threads, time
from ..system.descriptors import exists
from .base import Host, Missing, Probe

_FIRST_STEP = 4
_FIRST_SECONDS, _LONGEST_SECONDS = 15.0, 120.0
_MOST_ROWS = 50

_inherited: list[Any] = []
"""Trackers of parent processes. Freeing one would write to its parent's file."""


class MemrayLines(Probe):
    """Tracks in windows that double in length, and writes what each window has left allocated."""

    name = "native lines"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._memray: Any = None
        self._tracker: Any = None
        self._path = f"{host.options.spool}{os.sep}control-memray-{os.getpid()}"
        self._since_step, self._since_time = host.step, time.time()
        self._seconds = _FIRST_SECONDS
        if host.options.native:
            try:
                import memray
            except ImportError:
                raise Missing("--native needs memray in the program's Python: pip install memray") from None
            self._memray = memray

    def on_restart(self) -> None:
        self._since_step = 0

    def is_idle(self) -> bool:
        return not self._memray

    def on_step(self, now: float) -> None:
        if not self._memray:
            return
        step = self.host.step
        late = now - self._since_time >= self._seconds
        # Where there are steps, windows hold whole ones.
        if step >= max(2 * self._since_step, _FIRST_STEP) or (late and (step > self._since_step or not step)):
            if late:
                self._seconds = min(2 * self._seconds, _LONGEST_SECONDS)
            self.close()
            destination = self._memray.FileDestination(self._path, overwrite=True, compress_on_exit=False)
            kind = self._memray.FileFormat.AGGREGATED_ALLOCATIONS
            tracker = self._memray.Tracker(destination=destination, file_format=kind, memory_interval_ms=1000)
            _enter_aside(tracker)
            self._tracker, self._since_step, self._since_time = tracker, step, time.time()

    def forget(self) -> None:
        _inherited.append(self._tracker)
        self._tracker = None

    def close(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker is None:
            return
        tracker.__exit__(None, None, None)
        sizes: Counter[Stack] = Counter()
        if exists(self._path):  # The spool is gone if this process has outlived the recording.
            with self._memray.FileReader(self._path) as reader:
                for record in reader.get_leaked_allocation_records(merge_threads=True):
                    if stack := _stack(record.stack_trace()):
                        sizes[stack] += record.size
            os.unlink(self._path)
        window = {"since_step": self._since_step, "since_time": self._since_time}
        rows = sizes.most_common(_MOST_ROWS) or [((), 0)]
        self.host.write("native_sites", *({**window, "stack": stack, "bytes": size} for stack, size in rows))


def _enter_aside(tracker: Any) -> None:
    """From another thread: on the one that starts it, memray leaves out the frames that already run."""
    outcome: queue.SimpleQueue[object] = queue.SimpleQueue()

    def enter() -> None:
        try:
            outcome.put(tracker.__enter__())
        except Exception as error:
            outcome.put(error)

    threads.start_new_thread(enter, ())
    if isinstance(error := outcome.get(), Exception):
        raise error


def _stack(frames: list[tuple[str, str, int]]) -> Stack:
    """Empty for what the recorder itself has allocated. Its wrapper of backward only passes the call on."""
    if any(file.startswith(OWN_FOLDER) and function != "backward" for function, file, _ in frames):
        return ()
    return tuple(
        frame_at(file, line, function) for function, file, line in frames if not file.startswith(OWN_FOLDER)
    )
