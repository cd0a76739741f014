"""What the commands that read a SOURCE and write a file have in common."""

from __future__ import annotations

import argparse
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from memviewer.common.errors import MemviewerError
from memviewer.common.plain_text import printable, say

if TYPE_CHECKING:
    from memviewer.store.core.run import Run

HELP = "a recording, a folder of them, a PyTorch snapshot, or host:path"
_PATIENCE = 0.5
"""Seconds of work before progress shows."""


def add_options(parser: argparse.ArgumentParser, anonymize: bool = False) -> None:
    parser.set_defaults(anonymize=False)
    if anonymize:
        parser.add_argument(
            "--anonymize", action="store_true", help="leave out user names, hosts, arguments and source text"
        )
    parser.add_argument(
        "--remote-command",
        metavar="COMMAND",
        help="how to start memviewer on the other machine, when it is not on the PATH there",
    )


@contextmanager
def opened(sources: Sequence[str], args: argparse.Namespace) -> Iterator[list[Run]]:
    from memviewer.reports.anonymize import anonymized
    from memviewer.store import open_runs

    with ExitStack() as stack:
        with progress("Opening") as advance:
            runs = open_runs(sources, progress=advance, remote_command=args.remote_command)
        for run in runs:
            stack.callback(run.close)
        yield anonymized(runs) if args.anonymize else runs


@contextmanager
def opened_one(source: str, args: argparse.Namespace) -> Iterator[Run]:
    with opened([source], args) as runs:
        if len(runs) != 1:
            raise MemviewerError(f"{source} holds {len(runs)} separate runs; name one of its files")
        yield runs[0]


@contextmanager
def progress(title: str) -> Iterator[Callable[[float | None, str], None]]:
    """Yields a function that takes the fraction done and a text. Shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda fraction, text: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(printable(title), total=None)

    def advance(fraction: float | None, text: str) -> None:
        bar.update(
            task, description=printable(text), completed=fraction, total=None if fraction is None else 1
        )

    timer = threading.Timer(_PATIENCE, bar.start)
    timer.start()
    try:
        yield advance
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()


@contextmanager
def output(name: str, sources: Sequence[str]) -> Iterator[Path]:
    """Yields a path to write to. The file takes its name once it is whole, and an older one moves aside."""
    from recorder.storage.file_names import move_aside
    from recorder.system.files import rename_if_free

    path = Path(name)
    draft = None
    try:
        if not path.name or path.is_dir() or name.endswith(os.sep):
            raise MemviewerError(f"cannot write {name!r}: give the name of a file")
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
            raise MemviewerError(f"cannot write {name}: it is the file being read")
        if path.exists() and (
            not path.is_file() or path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
        ):
            yield path
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(8).hex()}{path.suffix}")
        yield draft
        while not rename_if_free(str(draft), name):
            say(f"moved the earlier {name} to {move_aside(name)}")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MemviewerError(f"cannot write {name}: {error.strerror or error}") from None
    finally:
        if draft is not None and os.path.lexists(draft):
            draft.unlink()
