"""A lock that lets one thread work in the recorder at a time, and that the others do not wait for."""

from __future__ import annotations

from _thread import RLock
from collections.abc import Callable
from typing import Any

from .interruptions import reraise_if_interruption


class Turn:
    """Whoever has the turn may be stopped in a signal handler that waits for another thread.

    So a thread that does not get it leaves its work in a queue, or skips it.
    """

    def __init__(self) -> None:
        lock: Any = RLock()
        self._lock = lock
        self.is_mine: Callable[[], bool] = lock._is_owned

    def take(self, work: Callable[..., object], args: tuple[Any, ...] = (), wait: float = 0.0) -> bool:
        """Do the work, unless the turn is taken for `wait` seconds or by a call that this one interrupted."""
        lock = self._lock
        if lock._is_owned():
            return False
        try:
            if not (lock.acquire(True, wait) if wait > 0 else lock.acquire(False)):
                return False
            work(*args)
            return True
        finally:
            # An exception may have hidden whether we got it. The lock knows, and refuses other threads.
            try:
                lock.release()
            except RuntimeError as error:
                reraise_if_interruption(error)
