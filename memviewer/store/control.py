"""What a viewer may ask of a run that is being recorded on this machine."""

from __future__ import annotations

import os
import socket

from memviewer.common.errors import MemviewerError
from memviewer.store.core.run import Run
from recorder.journal import spool as spools
from recorder.launch import control

STATE = "attach"
"""The key of `info` that says how `memviewer attach` sees the run: `outside`, `waiting` or `injected`."""
DETACHED = "detached"
"""The key that it adds when it leaves a process that is still running."""


def is_waiting(run: Run) -> bool:
    """Whether the recorder was injected, and its target has yet to wake."""
    return run.live and run.info().get(STATE) == "waiting"


def was_left_running(run: Run) -> bool:
    return DETACHED in run.info()


def can_sample(run: Run) -> bool:
    return _obstacle(run) is None


def request_sample(run: Run, label: str) -> None:
    """Ask every process for a labelled deep sample. It arrives within about two seconds."""
    obstacle = _obstacle(run)
    if obstacle is None:
        try:
            control.request_sample(run.info()["spool"], label)
        except OSError as error:
            obstacle = error.strerror or str(error)
    if obstacle is not None:
        raise MemviewerError(f"cannot ask for a sample: {obstacle}")


def _obstacle(run: Run) -> str | None:
    info = run.info()
    if not run.live:
        return "the run has ended"
    if info.get("host") != socket.gethostname():
        return "the run is on another machine"
    if info.get(STATE) in ("outside", "waiting"):
        return "no recorder is running inside the process"
    # The path comes from the file, so it must prove to be a spool in use before anything is written there.
    spool = info.get("spool", "")
    try:
        if os.stat(spool).st_uid != os.geteuid():
            return "the recording belongs to another user"
    except PermissionError:
        return "the recording belongs to another user"
    except (OSError, ValueError):
        return "the run has ended"
    return None if spools.writer_is_alive(spool) else "the run has ended"
