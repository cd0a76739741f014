"""Python source as a recording keeps it: without its comments, and with `"***"` for each string.

No list of names or shapes recognises every password, so the rule is the other way round: a string stays only
where it is known to be harmless.
"""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from .masking import MASK

_HIDDEN = f'"{MASK}"'
_HARMLESS = re.compile(r"|__main__|(?:cpu|cuda|xpu|mps|meta)(?::\d{1,2})?")
_CODE = (tokenize.NAME, tokenize.NUMBER, tokenize.OP)
# From Python 3.12 on, an f-string comes in parts, and may hold other strings.
_OPENING = [kind for kind, name in tokenize.tok_name.items() if name.endswith("STRING_START")]
_CLOSING = [kind for kind, name in tokenize.tok_name.items() if name.endswith("STRING_END")]


class _Word(NamedTuple):
    """A name, a number, an operator or a whole string."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str
    is_string: bool


def without_literals(source: str, keys: Container[str] = ()) -> list[str]:
    """Return the lines of `source` as they may be stored. Those after a syntax error are empty.

    `keys` are strings that stay where they are a subscript, as in `history["loss"]`.
    """
    lines = [""] * len(source.removesuffix("\n").split("\n"))
    previous = _Word((0, 0), (0, 0), "", False)
    for word in _words(source):
        text = word.text
        if word.is_string and not _may_stay(text, keys if previous.text == "[" else ()):
            text = _HIDDEN
        row, column = word.start
        gap = column - previous.end[1] if previous.end[0] == row else column
        lines[row - 1] += " " * gap + text
        previous = word
    return lines


def code_of(line: str) -> str:
    """Return what a line has in common in all recordings, whichever of its strings they kept."""
    return without_literals(line.strip())[0]


def command_without_literals(command: Sequence[str]) -> list[str]:
    """Return the words of a command, with the rule applied to the source after `python -c`."""
    words, is_pythons_option = list(command), False
    for place, word in enumerate(words[:-1]):
        if is_pythons_option and re.fullmatch(r"-[A-Za-z]*c", word):
            words[place + 1] = "\n".join(without_literals(words[place + 1]))
            break
        is_python = word.rpartition("/")[2].startswith("python")
        is_pythons_option = is_python or (is_pythons_option and word != "-m" and not word.endswith(".py"))
    return words


def _may_stay(literal: str, keys: Container[str]) -> bool:
    value = literal[1:-1]
    return literal.startswith(("'", '"')) and (value in keys or _HARMLESS.fullmatch(value) is not None)


def _words(source: str) -> Iterator[_Word]:
    depth, opened = 0, (0, 0)
    for token in _tokens(source):
        if token.type in _OPENING:
            opened = opened if depth else token.start
            depth += 1
        elif token.type in _CLOSING:
            depth -= 1
            if not depth:
                yield _Word(opened, token.end, "", True)
        elif not depth and (token.type in _CODE or token.type == tokenize.STRING):
            yield _Word(token.start, token.end, token.string, token.type == tokenize.STRING)


def _tokens(source: str) -> Iterator[tokenize.TokenInfo]:
    """Yield them up to the first error, after which strings cannot be told from code."""
    # Without escapes, or the tokenizer would repeat its warnings about bad ones.
    text = io.StringIO(re.sub(r"\\[^\r\n]", "__", source))
    try:
        for token in tokenize.generate_tokens(text.readline):
            if token.type == tokenize.ERRORTOKEN:
                return
            yield token
    except (tokenize.TokenError, SyntaxError, UnicodeError):
        return
