"""`memviewer recover`: finish a recording that was cut short."""

from __future__ import annotations

import argparse
import os

from memviewer.commands.sources import progress
from memviewer.common.plain_text import printable

EXAMPLES = """example:
  memviewer recover run.h5    add what run.h5.journal/ holds, and make it a file that any HDF5 tool reads

The other commands open such a recording as it is.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", metavar="FILE", help="the recording")


def execute(args: argparse.Namespace) -> int:
    from memviewer.analysis import overview
    from memviewer.store import open_run
    from memviewer.store.local.recording import recover

    with progress("Recovering") as advance:
        finished = recover(args.recording, advance)
    name = finished if finished and finished != os.path.realpath(args.recording) else args.recording
    with open_run(name) as run:
        lost = overview.lost_rows(run)
        steps = max((process.steps for process in run.processes()), default=0)
    done = "is recovered" if finished else "was finished already" if lost else "was complete already"
    print(f"{printable(name)} {done}, with {steps:,} steps.")
    if lost:
        print(f"The recording is incomplete: {printable(lost.reason)}.")
    return 0
