"""The recorder inside a process that `memviewer attach --inject` has entered.

This runs on a thread of its own. The main thread, which was interrupted at some arbitrary point, only
started that thread.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

from .. import session
from ..launch import control
from ..launch.options import Options
from ..runtime.background import Background
from ..runtime.interruptions import ignoring, refuse_signals
from ..runtime.unpatched import os, threads, time
from ..system.descriptors import KeptFile, exists
from ..system.lifetimes import is_running

_POLL = 0.1

_changing = threads.allocate_lock()
"""Only our own threads take it, when two viewers attach at once."""
os.register_at_fork(after_in_child=_changing._at_fork_reinit)  # type: ignore[attr-defined]


def stay(spool: str, viewer: int, born: int) -> None:
    """Record until the viewer removes its ticket file, or until the viewer's process ends."""
    refuse_signals()
    ticket, answer = (spool + os.sep + name for name in (control.TICKET, control.ANSWER))
    while _is_loading("torch") or _is_loading("torch._dynamo"):
        time.sleep(_POLL)
    with _changing:
        if session.current() is not None:
            raise RuntimeError("it is being recorded already")
        ours = session.start(Options(spool))
    try:
        KeptFile(answer).close()
    finally:
        Background(_leave_with_viewer(ours, ticket, answer, viewer, born)).start()


def _leave_with_viewer(
    ours: session.Session, ticket: str, answer: str, viewer: int, born: int
) -> Iterator[float]:
    while not ours.closed and exists(ticket) and is_running(viewer, born):
        yield _POLL
    try:
        with _changing:
            ours.close()
    finally:
        with ignoring(OSError):
            os.unlink(answer)


def _is_loading(module: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False))
