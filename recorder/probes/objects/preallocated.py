"""Buffers whose slots are made in advance, as by `[None] * n` or `np.zeros(n, dtype=object)`."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from ...runtime.classes import ids

_LOOKS = 64
_NUMBERS = ids(int, float, bool)


class Fill(NamedTuple):
    used: int
    reach: int
    """No slot from this one on is in use."""


def fill(item: Callable[[int], Any], length: int) -> Fill | None:
    """None unless some slots are blank, and the others hold more than numbers."""

    def is_blank(index: int) -> bool:
        return (value := item(index)) is None or (type(value) is int and value == 0)

    if length < _LOOKS:
        return None
    places = [look * (length - 1) // (_LOOKS - 1) for look in range(_LOOKS)]
    used = [place for place in places if not is_blank(place)]
    if len(used) == _LOOKS or (used and all(id(type(item(place))) in _NUMBERS for place in used)):
        return None
    if used and used == places[: len(used)]:
        reach = bisect_left(range(length), True, used[-1], places[len(used)], key=is_blank)
        return Fill(reach, reach)
    return Fill(length * len(used) // _LOOKS, length)
