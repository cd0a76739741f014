"""The report as text."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from memviewer.common.errors import MemviewerError
from memviewer.common.plain_text import printable
from memviewer.reports import wording
from memviewer.reports.content import Report
from memviewer.reports.ignores import find_ignores
from memviewer.reports.text_layout import write_cards
from memviewer.store.core.run import Run


def print_report(runs: Sequence[Run], stream: TextIO, brief: bool = False) -> None:
    """The report at the end of a run, which a mistake in pyproject.toml must not cost the user."""
    try:
        ignores = find_ignores(Path.cwd())
    except (MemviewerError, OSError) as error:
        print(f"memviewer: nothing is ignored: {printable(str(error))}", file=stream)
        ignores = None
    write_report(Report(runs, ignores), stream, brief)


def write_report(report: Report, stream: TextIO, brief: bool = False, verbose: bool = False) -> None:
    report = report.with_real_lines()
    cards = wording.cards(report) if verbose else wording.short_cards(report, totals=not brief)
    write_cards(map(wording.heading, report.parts), cards, stream)
