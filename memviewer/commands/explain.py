"""`memviewer explain`: what a pasted out-of-memory message can tell."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import textwrap
from dataclasses import asdict

from memviewer.common.errors import MemviewerError
from memviewer.common.units import format_bytes

EXAMPLES = """examples:
  memviewer explain "CUDA out of memory. Tried to allocate 530.00 MiB (GPU 0; ...)"
  memviewer explain - < train.log      the message may be anywhere in a log or traceback
  memviewer explain - < slurm-123.out  errors about RAM and shared memory are known too
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("message", nargs="+", metavar="MESSAGE", help="the text, or - to read standard input")
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(args: argparse.Namespace) -> int:
    from memviewer.analysis.allocator.explanation import explain
    from memviewer.reports.document import dumps

    result = explain(_standard_input() if args.message == ["-"] else " ".join(args.message))
    if args.json:
        print(dumps(asdict(result)))
        return 0
    width = min(shutil.get_terminal_size().columns, 110) if sys.stdout.isatty() else sys.maxsize
    print(textwrap.fill(result.summary, width), end="\n\n")
    if result.figures:
        print(*(f"  {label:<25}{format_bytes(size):>10}" for label, size in result.figures), "", sep="\n")
    print(textwrap.fill(f"Fix: {result.fix}", width))
    return 0


def _standard_input() -> str:
    from memviewer.analysis.allocator.messages import LONGEST

    data = sys.stdin.buffer.read(LONGEST + 1) if sys.stdin else b""
    if len(data) > LONGEST:
        raise MemviewerError(f"the input is longer than the limit of {LONGEST >> 20} MiB; pass only its end")
    return data.decode(json.detect_encoding(data), "replace")  # PowerShell writes UTF-16
