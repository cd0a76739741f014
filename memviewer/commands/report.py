"""`memviewer report`: the findings, for a terminal, as JSON or as a page."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from memviewer.commands import sources
from memviewer.common.plain_text import say
from memviewer.common.units import parse_bytes

EXAMPLES = """examples:
  memviewer report run.h5                                  the findings and the peaks
  memviewer report run.h5 --verbose                        every note, pool and device in full
  memviewer report run.h5 --json                           the same for a program
  memviewer report run.h5 --html run.html --anonymize      one page for a bug report
  memviewer report run.h5 --fail-on leak --max-peak 8GiB   exit with 1 if either gate fails
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=sources.HELP)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown, for an issue or a CI summary")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every finding, pool and device")
    parser.add_argument("--html", metavar="OUT.html", help="also write one offline page with plots")
    parser.add_argument(
        "--fail-on",
        choices=("leak", "overflow", "warning"),
        help="exit with 1 on a leak or a run too short to judge; with `overflow` also on a buffer that will "
        "not fit, and with `warning` on any warning",
    )
    parser.add_argument(
        "--max-peak",
        metavar="SIZE",
        help="exit with 1 if more than this is allocated on a GPU or, with no GPU, resident in a process",
    )
    sources.add_options(parser, anonymize=True)


def execute(args: argparse.Namespace) -> int:
    from memviewer.reports import document, gates, markdown, page, terminal
    from memviewer.reports.content import Report
    from memviewer.reports.ignores import find_ignores

    limit = None if args.max_peak is None else parse_bytes(args.max_peak)
    ignores = find_ignores(Path.cwd())
    with sources.opened(args.sources, args) as runs:
        with sources.progress("Analysing"):
            report = Report(runs, ignores)
        if args.html is not None:
            with sources.output(args.html, args.sources) as path:
                path.write_text(page.html_page(report), encoding="utf-8")
        if args.json:
            print(document.dumps(document.report_document(report)))
        elif args.markdown:
            print(markdown.markdown(report, args.verbose), end="")
        else:
            terminal.write_report(report, sys.stdout, verbose=args.verbose)
        failures = gates.failures(report, args.fail_on, limit)
    sys.stdout.flush()
    for line in failures:
        say(f"failed {line}")
    return 1 if failures else 0
