"""An exception's text as a recording keeps it: its words, without the values in it.

A message may print a tensor, an array, a row of data or a line of source. So numbers, lists and quotations
become `***`, apart from the sizes and codes by which an out-of-memory error is read.
"""

from __future__ import annotations

import re

from .masking import MASK

_NAMES_AN_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception)(?::|$)")
_FRAME = re.compile(r'\s*File ".*", line \d')

_VALUE = r"""
    \[[^\]]*\]*                                                  # a list, or a row of a matrix
  | (?<!\w)[bru]?(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)       # a quotation
  | [-+]?(?:(?<![A-Za-z\d])\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?j?  # a number that is no part of a name
  | (?<![A-Za-z])(?:True|False|nan|inf)\b
"""
_NO_VALUE = r"""
    \[(?:Errno|WinError)\ \d{1,5}\]
  | \bcuda:\d{1,2}\b
  | \b\d{1,12}(?:x\d{1,12})+\b                                   # a shape
"""
_PART_OF_A_MEMORY_ERROR = r"""
    (?i:
        (?<![\d.])\d[\d,]{0,26}(?:\.\d{0,6})?\ ?(?:bytes|[kmgtpe]i?b|b)\b
      | \b(?:gpu|device|process|pid|error|code|exitcode|signal|failure|line|detected|size|required|limit)
        [\ :(<]{1,3}-?\d{1,20}(?!\d|\.\d)
      | \[(?:cuda|hip)\] | 'out\ of\ memory' | '/dev/shm/[\w./-]{0,80}' | \b1\ ?eb\b
      | "[\w./-]{0,200}\.cpp":\d{1,6}
    )
"""
_IN_ANY_ERROR = re.compile(f"(?P<kept>{_NO_VALUE})|{_VALUE}", re.VERBOSE)
_IN_A_MEMORY_ERROR = re.compile(f"(?P<kept>{_NO_VALUE}|{_PART_OF_A_MEMORY_ERROR})|{_VALUE}", re.VERBOSE)
_RUN_OF_MASKS = re.compile(rf"{re.escape(MASK)}(?:[ ,]*{re.escape(MASK)})+")


def without_values(text: str, is_about_memory: bool) -> str:
    """Return what may be stored of `Name: message`.

    Of most errors that is the first line, and the one that names an error passed on from a worker. An
    out-of-memory error has sizes on any line, and loses only the tracebacks that it quotes.
    """
    first, *rest = text.split("\n")
    if is_about_memory:
        lines, pattern = [first, *_without_tracebacks(rest)], _IN_A_MEMORY_ERROR
    else:
        lines, pattern = [first, *filter(_NAMES_AN_EXCEPTION.match, rest)], _IN_ANY_ERROR
    masked = (pattern.sub(lambda match: match["kept"] or MASK, line) for line in lines)
    return "\n".join(_RUN_OF_MASKS.sub(MASK, line) for line in masked)


def _without_tracebacks(lines: list[str]) -> list[str]:
    kept, in_traceback = [], False
    for line in lines:
        in_traceback = bool(_FRAME.match(line)) or (in_traceback and line.startswith(" "))
        if not in_traceback:
            kept.append(line)
    return kept
