"""Look through a large container for the few items that hold most of its memory.

The usual search reads some 200 items and scales up, which misses one large row in a thousand.
"""

from __future__ import annotations

import types
from collections.abc import Container, Iterator
from typing import Any

from ...runtime.tensors import bytes_of
from ...runtime.unpatched import gc, time
from .edges import Edge, spread

_MOST_ITEMS = 8192
"""Weighed at each sample, in about 30 ms."""
_LONGEST_COPY = 200_000
"""A container that cannot be indexed is copied, which writes the reference count of every item."""
_DEPTH, _WIDTH = 3, 32
_SMALL_BITS = 12
"""Items of less than 4 KiB form one class."""
_GOLDEN = 0.6180339887
"""Its multiples cover a container evenly, and fall in with no period of the program's."""
_SHARED = (type, types.ModuleType, types.FunctionType, types.FrameType)


class LargeItems:
    def __init__(self) -> None:
        self.everywhere = False
        """Whether this sample weighs every large container, or only those that were found uneven."""
        self._uneven: set[str] = set()

    def wants(self, path: str) -> bool:
        return self.everywhere or path in self._uneven

    def edges(
        self, path: str, container: Any, base: Any, scales: Scales, limit: int, deadline: float
    ) -> list[Edge]:
        """Some items of each size class, each standing for its class. Empty where all are alike."""
        length = base.__len__(container)
        items = _some_items(container, base, length)
        classes: dict[int, list[tuple[Any, int]]] = {}
        for number, item in enumerate(items):
            if not number % 256 and time.thread_time() > deadline:
                return []
            size = scales.weigh(item)
            classes.setdefault(max(size.bit_length(), _SMALL_BITS), []).append((item, size))
        if len(classes) < 2:
            return []
        self._uneven.add(path)
        edges = []
        for bits, members in classes.items():
            picked = [members[index] for index in spread(len(members), max(limit // len(classes), 2))]
            scale = len(members) / len(picked)
            if bits > _SMALL_BITS:
                scale = sum(size for _, size in members) / sum(size for _, size in picked)
            edges.append(Edge("[*]", [item for item, _ in picked], scale * length / len(items)))
        return edges


def _some_items(container: Any, base: Any, length: int) -> list[Any]:
    if base is not list and length > _LONGEST_COPY:
        return []
    if base is not list:
        container = list(dict.values(container) if base is dict else base.__iter__(container))
    places: Iterator[int] = iter(range(length))
    if length > _MOST_ITEMS:
        places = iter({int(turn * _GOLDEN % 1 * length) for turn in range(_MOST_ITEMS)})
    return [list.__getitem__(container, place) for place in places]


class Scales:
    """Weighs the arrays, tensors and texts near an object. Each counts for the first object to reach it."""

    def __init__(self, seen: Container[int], array: type, tensor: type) -> None:
        self._seen, self._array, self._tensor = seen, array, tensor
        self._weighed: set[int] = set()

    def weigh(self, item: Any) -> int:
        total, level = 0, [item]
        for _ in range(_DEPTH + 1):
            inner = []
            for value in level[:_WIDTH]:
                kind = type(value)
                if kind is int or kind is float or id(value) in self._weighed or id(value) in self._seen:
                    continue
                self._weighed.add(id(value))
                if kind is str or kind is bytes or kind is bytearray:
                    total += len(value)
                elif kind is self._array:
                    total += value.nbytes
                elif kind is self._tensor:
                    total += bytes_of(value) or 0
                elif not issubclass(kind, _SHARED):
                    inner.append(value)
            if not inner:
                break
            level = gc.get_referents(*inner)
        return total
