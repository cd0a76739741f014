"""Cards laid out for a terminal, or for a pipe."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from memviewer.common.plain_text import printable
from memviewer.reports.card import Card

_TAG_STYLES = {
    "bold red": ("LEAK", "NEW", "NEW LEAK", "REMAINS", "STILL LEAKS", "TOO BIG"),
    "bold yellow": ("WARNING", "UNKNOWN", "GROWING", "GAP", "MAY FIT"),
    "bold green": ("OK", "GONE", "FIXED", "FITS"),
}
_ROW_STYLES = {"held by": "bold", "fix": "green"}
_WIDEST = 120
_LEAST_ROOM = 30
"""With less room beside a label, the text goes under it."""


def write_cards(headings: Iterable[str], cards: Iterable[Card], stream: TextIO) -> None:
    page = _Page(stream)
    # Written by us, because rich would exit with a gate's code when the pipe is closed.
    with page.console.capture() as capture:
        _lay_out(page, headings, cards)
    stream.write(capture.get())


def _lay_out(page: _Page, headings: Iterable[str], cards: Iterable[Card]) -> None:
    for heading in headings:
        page.hang(Text(), heading, "dim")
    compact = False
    for card in cards:
        if not compact or card.rows or card.table:
            page.console.line()
        compact = not (card.rows or card.table)
        style = next((style for style, tags in _TAG_STYLES.items() if card.tag in tags), "bold cyan")
        page.hang(Text(f"{card.tag}  " if card.tag else "", style), card.headline, "" if compact else "bold")
        width = max([7, *(len(label) for label, _ in card.rows)])
        for label, text in card.rows:
            page.hang(Text(f"  {label:{width}}  ", "dim"), text, _ROW_STYLES.get(label, ""))
        page.table(card.table, width + 4 if card.rows else 2)


class _Page:
    def __init__(self, stream: TextIO) -> None:
        plain = bool(os.environ.get("NO_COLOR"))
        self.console = Console(file=stream, color_system=None if plain else "auto", soft_wrap=True)
        # Lines in a pipe stay whole, for grep.
        wraps = self.console.is_terminal or "COLUMNS" in os.environ
        self.width = min(self.console.width, _WIDEST) if wraps else None

    def hang(self, label: Text, text: str, style: str = "") -> None:
        """Print `text` after `label`, with further lines indented to match."""
        body = Text(self._literal(text), style)
        if self.width is None:
            self._print(label, body)
            return
        if len(label) > 4 and self.width - len(label) < _LEAST_ROOM:
            self._print(label)
            label = Text(" " * 4)
        for line in body.wrap(self.console, max(self.width - len(label), 1), overflow="fold"):
            self._print(label, line)
            label = Text(" " * len(label))

    def table(self, rows: Sequence[Sequence[str]], indent: int) -> None:
        """Figures come first, aligned right, so that a long name can wrap."""
        widths = [max(map(cell_len, column)) for column in list(zip(*rows, strict=True))[1:]]
        for name, *figures in rows:
            cells = "".join(f"{figure:>{width}}  " for figure, width in zip(figures, widths, strict=True))
            narrow = self.width is not None and self.width - indent - len(cells) < _LEAST_ROOM
            self.hang(Text(" " * (2 if narrow else indent) + cells), name)

    def _print(self, *parts: Text) -> None:
        line = Text.assemble(*parts)
        line.rstrip()
        self.console.print(line)

    def _literal(self, text: str) -> str:
        encoding = self.console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)
