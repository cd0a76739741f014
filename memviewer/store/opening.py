"""Open the sources that the user names, as runs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack

from memviewer.common.errors import MemviewerError
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Progress
from memviewer.store.launches import merge_launches
from memviewer.store.local import files
from memviewer.store.remote.client import open_remote
from memviewer.store.remote.ssh import split_source

Source = str | os.PathLike[str]


def open_run(source: Source, *, remote_command: str | None = None) -> Run:
    """As `open_runs`, for a source that holds one run."""
    runs = open_runs([source], remote_command=remote_command)
    if len(runs) > 1:
        for run in runs:
            run.close()
        raise MemviewerError(f"{os.fspath(source)} holds {len(runs)} separate runs: name one of them")
    return runs[0]


def open_runs(
    sources: Iterable[Source], progress: Progress | None = None, *, remote_command: str | None = None
) -> list[Run]:
    """Open recordings, folders of them, PyTorch snapshots, and any of these as `host:path` through ssh.

    The files of one distributed launch become one run. Raises `MemviewerError`.
    """
    progress = progress or (lambda fraction, text: None)
    runs: list[Run] = []
    with ExitStack() as undo:
        for source in [os.fspath(source) for source in sources]:
            remote = None if files.exists(source) else split_source(source)
            if remote:
                found = open_remote(*remote, progress, remote_command)
            else:
                found = files.open_files(source, progress)
            runs += map(undo.enter_context, found)
        runs = merge_launches(runs)
        undo.pop_all()
    return runs
