"""`memviewer attach`: watch a process that is already running."""

from __future__ import annotations

import argparse
import math
import sys
from typing import TYPE_CHECKING

from memviewer.common.errors import MemviewerError
from memviewer.common.plain_text import printable, say
from memviewer.common.units import format_bytes, format_change, format_seconds

if TYPE_CHECKING:
    from memviewer.store.core.run import Run

EXAMPLES = """examples:
  memviewer attach                    list your Python processes
  memviewer attach 4242               follow its recording, or else watch it from outside
  memviewer attach 4242 --inject      start the full recorder inside it, until you detach
  memviewer attach 4242 --inject --no-window --duration 60
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="the process (default: list them)")
    parser.add_argument("-o", "--output", metavar="run.h5", help="where to record (default: run.h5)")
    parser.add_argument(
        "--inject", action="store_true", help="start the recorder inside it, for steps, holders and lines"
    )
    parser.add_argument("--no-window", action="store_true", help="only print the findings at the end")
    parser.add_argument("--duration", type=float, metavar="SECONDS", help="detach after this long")


def execute(args: argparse.Namespace) -> int:
    if args.pid is None:
        if args.inject or args.output or args.duration is not None:
            raise MemviewerError("give the PID of a process; `memviewer attach` alone lists yours")
        return _list()
    if args.duration is not None and not args.duration > 0:
        raise MemviewerError("--duration must be a number of seconds above 0")

    from memviewer.attach.attachment import Attachment
    from memviewer.gui.launch import has_display
    from memviewer.reports.terminal import print_report
    from memviewer.store import open_runs

    with Attachment(args.pid, args.output, args.inject) as attachment:
        if not args.no_window:
            if has_display():
                attachment.open_window()
            else:
                say("no display here; on your own machine, `memviewer open HOST:PATH` shows it live")
        attachment.stay(args.duration or math.inf)
    (run,) = open_runs([attachment.output])
    with run:
        print_report([run], sys.stdout, brief=True)
        _print_outside(run)
    sys.stdout.flush()
    attachment.wait_for_window()
    return 0


def _print_outside(run: Run) -> None:
    from memviewer.analysis.common.process_groups import process_label
    from memviewer.analysis.outside import outside_changes, outside_devices

    tables = {"Private memory as seen from outside": changes} if (changes := outside_changes(run)) else {}
    for gpu in outside_devices(run):
        heading = f"Memory on {printable(gpu.device)} as nvidia-smi counts it"
        if gpu.free_bytes is not None and gpu.total_bytes is not None:
            heading += f" ({format_bytes(gpu.free_bytes)} of {format_bytes(gpu.total_bytes)} is free)"
        tables[heading] = gpu.changes
    for heading, changes in tables.items():
        print(f"\n{heading}:")
        if not changes:
            print("  the driver gives no figure by process")
        for change in changes:
            sizes = f"{format_bytes(change.last):>9}  {format_change(change.last - change.first):>10}"
            name = printable(process_label(change.process))
            print(f"  {sizes} in {format_seconds(change.seconds)}  {name}")


def _list() -> int:
    import shutil
    import time

    from memviewer.attach.targets import candidates

    if not (found := candidates()):
        print("You have no Python process running on this machine.")
        return 0
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    print(f"{'PID':>8}  {'MEMORY':>9}  {'AGE':>8}  {'WORKERS':>7}  {'RECORDED':<8}  COMMAND")
    for row in found:
        age = format_seconds(max(time.time() - row.started, 0))
        facts = f"{row.pid:>8}  {format_bytes(row.rss):>9}  {age:>8}  {row.children or '':>7}"
        print(f"{facts}  {'yes' if row.recorded else '':<8}  {printable(row.command)}"[:width])
    print("\nNext: memviewer attach PID --inject")
    return 0
