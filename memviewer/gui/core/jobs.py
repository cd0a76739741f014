"""Work off the UI thread. Under one key, a newer request replaces an older one."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Qt, Signal

from memviewer.common.errors import MemviewerError

T = TypeVar("T")
_REST = 0.12


class Cancelled(BaseException):
    """Raised inside a job that is no longer wanted, when it reports progress."""


@dataclass(eq=False)
class _Job:
    key: Hashable
    work: Callable[[], Any]
    done: Callable[[Any], None]
    failed: Callable[[str], None]
    thread: threading.Thread | None = None
    cancelled: bool = False
    on_cancel: list[Callable[[], object]] = field(default_factory=list)
    result: Any = None
    error: str | None = None


class Jobs(QObject):
    """Call from the UI thread, where `done`, `failed` and the signal `progressed` also run.

    Each key has at most one job running and one waiting. A running job still delivers its result
    before the next starts, so that a view keeps moving under a stream of requests.
    """

    progressed = Signal(object, str)
    _ended = Signal(object)

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self._running: dict[Hashable, _Job] = {}
        self._waiting: dict[Hashable, _Job] = {}
        self._abandoned: list[_Job] = []
        self._current = threading.local()
        self._ended.connect(self._deliver, Qt.ConnectionType.QueuedConnection)

    @property
    def idle(self) -> bool:
        return not self._running

    def busy(self, key: Hashable) -> bool:
        return key in self._running

    def submit(
        self, key: Hashable, work: Callable[[], T], done: Callable[[T], None], failed: Callable[[str], None]
    ) -> None:
        self._waiting[key] = _Job(key, work, done, failed)
        if key not in self._running:
            self._start(key)

    def cancel(self, key: Hashable) -> None:
        self._waiting.pop(key, None)
        if job := self._running.pop(key, None):
            job.cancelled = True
            for undo in job.on_cancel:
                undo()
            self._abandoned = [old for old in self._abandoned if old.thread and old.thread.is_alive()] + [job]

    def cancel_all(self) -> None:
        for key in list(self._running):
            self.cancel(key)

    def join(self, seconds: float = 3) -> None:
        """Wait for cancelled jobs. One that is still inside h5py when Python exits would hang it."""
        deadline = time.monotonic() + seconds
        for job in self._abandoned:
            if job.thread is not None:
                job.thread.join(max(deadline - time.monotonic(), 0))

    def on_cancel(self, undo: Callable[[], object]) -> None:
        """Call from inside a job, with something that cuts it short, such as closing what it reads."""
        self._current.job.on_cancel.append(undo)

    def progress(self, fraction: float | None, text: str) -> None:
        """Call from inside a job."""
        job = getattr(self._current, "job", None)
        if job is not None and job.cancelled:
            raise Cancelled
        self.progressed.emit(fraction, text)

    def superseded(self) -> bool:
        """Call from inside a job: whether its result is already out of date."""
        job = self._current.job
        return bool(job.cancelled) or job.key in self._waiting

    def rested(self) -> bool:
        """Call from inside a slow job. It waits a moment, and returns whether no newer request has come."""
        time.sleep(_REST)
        return not self.superseded()

    def _start(self, key: Hashable) -> None:
        job = self._running[key] = self._waiting.pop(key)
        # A daemon, so that a read stuck on a dead mount cannot keep the program from ending.
        job.thread = threading.Thread(target=self._work, args=(job,), name="memviewer job", daemon=True)
        job.thread.start()

    def _work(self, job: _Job) -> None:
        self._current.job = job
        try:
            job.result = job.work()
        except Cancelled:
            pass
        except MemviewerError as error:
            job.error = str(error)
        except Exception as error:  # A fault in one view must leave the others usable.
            job.error = f"Internal error: {error!r}"
            if not job.cancelled:
                traceback.print_exc()
        if not job.cancelled:
            self._ended.emit(job)

    def _deliver(self, job: _Job) -> None:
        if job.cancelled or job.thread is None:
            return
        job.thread.join()
        del self._running[job.key]
        if job.key in self._waiting:
            self._start(job.key)
        if job.error is None:
            job.done(job.result)
        else:
            job.failed(job.error)
