"""The recorder's own threads, which the program does not see and which step aside when it forks.

From Python 3.12 on, `os.fork` warns in a process that has a second thread. So a thread's work is a generator
that yields the seconds to sleep. The thread can then end before a fork, and a new one go on after it.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from itertools import repeat
from typing import Any

from .interruptions import ignoring, refuse_signals
from .isolation import untraced
from .patches import Patch, remove_all
from .unpatched import get_ident, os, threads, time

_WARNS_OF_THREADS = sys.version_info >= (3, 12)
_LONGEST_WAIT = 1.0
"""Seconds that a fork waits for a thread to end."""
_POLL = 0.00005

_running: list[Background] = []
_patches: list[Patch] = []


class Background:
    """Runs a generator on a thread that is no `threading.Thread`, so that nobody waits for it."""

    def __init__(self, work: Iterator[float]) -> None:
        self._work = work
        self._due = 0.0
        self._ident: int | None = None
        self._task = ""
        """The thread's folder in /proc."""
        self._paused = True
        self._wake = threads.allocate_lock()
        self._busy = threads.allocate_lock()
        """Held from the start of a thread until its last line."""

    def start(self) -> None:
        _running.append(self)
        if _WARNS_OF_THREADS and not _patches:
            _wrap_forks()
        self.resume()

    def is_current(self) -> bool:
        return get_ident() == self._ident

    def resume(self) -> None:
        """Start a thread for the work, unless it has one."""
        self._paused = False
        if self in _running and self._busy.acquire(False):
            self._task = ""
            with ignoring(RuntimeError):  # Python is shutting down, or there is no room for a thread.
                threads.start_new_thread(untraced, (self._run,))
                return
            self._busy.release()

    def pause(self) -> None:
        """End the thread, and wait until the kernel no longer counts it."""
        self._paused = True
        with ignoring(RuntimeError):
            self._wake.release()
        deadline = time.monotonic() + _LONGEST_WAIT
        while (self._busy.locked() or os.access(self._task, 0)) and time.monotonic() < deadline:
            time.sleep(_POLL)

    def _run(self) -> None:
        try:
            self._ident, self._task = get_ident(), f"/proc/self/task/{threads.get_native_id()}"
            refuse_signals()
            while not self._paused:
                if (left := self._due - time.monotonic()) > 0:
                    self._wake.acquire(True, left)
                elif (seconds := next(self._work, None)) is not None:
                    self._due = time.monotonic() + seconds
                else:
                    self._finish()
                    return
        finally:
            self._ident = None
            self._busy.release()

    def _finish(self) -> None:
        _running.remove(self)
        if not _running:
            remove_all(_patches)


def forget_threads() -> None:
    """In a forked child, which has none of its parent's threads."""
    _running.clear()
    remove_all(_patches)


def _wrap_forks() -> None:
    """Wrap in C alone: with a frame of ours around it, a true warning would name our file as its place."""
    module = sys.modules["os"]
    call: Callable[[Any], Any] = vars(operator)["call"]
    for name in ("fork", "forkpty"):
        if original := getattr(module, name, None):
            forks = map(_after_fork, map(call, map(_before_fork, repeat(original))))
            _patches.append(Patch(module, name, update_wrapper(partial(next, forks), original)))


def _before_fork(fork: Any) -> Any:
    for background in _running.copy():
        background.pause()
    return fork


def _after_fork(result: Any) -> Any:
    for background in _running.copy():
        background.resume()
    return result
