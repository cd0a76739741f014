"""A report as Markdown, for an issue, a chat or a CI summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from memviewer.common.plain_text import printable
from memviewer.reports import wording
from memviewer.reports.card import Card
from memviewer.reports.content import Report


def markdown(report: Report, verbose: bool = False) -> str:
    cards = wording.cards(report) if verbose else wording.short_cards(report)
    headings = (_code(wording.heading(part)) for part in report.parts)
    return "\n\n".join([*headings, *markdown_blocks(cards)]) + "\n"


def markdown_blocks(cards: Iterable[Card]) -> Iterator[str]:
    """All text from a recording stands in code, where it cannot link, mention someone or load a picture."""
    for card in cards:
        yield f"**{card.tag}** {_code(card.headline)}" if card.tag else _code(card.headline)
        width = max((len(label) for label, _ in card.rows), default=0)
        lines = [f"{label:{width}}  {text}" for label, text in card.rows]
        lines += ["  ".join([*(f"{figure:>9}" for figure in figures), name]) for name, *figures in card.table]
        if lines:
            text = "\n".join(map(printable, lines))
            fence = _ticks(text, least=3)
            yield f"{fence}text\n{text}\n{fence}"


def _code(text: str) -> str:
    text = " ".join(printable(text).split())
    return f"{_ticks(text)} {text} {_ticks(text)}" if "`" in text else f"`{text}`"


def _ticks(text: str, least: int = 1) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
