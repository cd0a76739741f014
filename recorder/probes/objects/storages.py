"""The memory behind tensors and numpy arrays. Each storage counts once, for the first holder to reach it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ...runtime.tensors import Block, blocks_of, bytes_of
from ...runtime.unpatched import interpreter
from ..base import Origin
from .edges import BLOCK
from .tree import Holder

Locate = Callable[[Block], Origin]
"""Tells where and when a block was made."""


def share(weight: float, references: int) -> float:
    """The weight of an object reached from a sampled item. One that many items share is not multiplied."""
    return weight if references <= BLOCK + 4 else max(1.0, weight * BLOCK / references)


class Storage:
    category = "other"
    module = ""
    covered = 0.0
    """The bytes that views on it can see."""
    saved = False

    def __init__(
        self, device: str, address: int, size: int, tensor: Any, holder: Holder, weight: float
    ) -> None:
        self.device, self.address, self.size = device, address, size
        self.tensor, self.holder, self.weight = tensor, holder, weight
        self.origin = Origin((), None)


class Storages:
    def __init__(self, locate: Locate) -> None:
        self.found: dict[tuple[str, int], Storage] = {}
        self._arrays: dict[int, Storage] = {}
        self._locate = locate
        core = getattr(sys.modules.get("torch"), "_C", None)
        self._users = getattr(core, "_storage_Use_Count", None)
        self._by_tensor: dict[int, tuple[Any, list[Storage]]] = {}

    def claim(self, tensor: Any, holder: Holder, weight: float, seen: int | None = None) -> list[Storage]:
        """Note a tensor's storages, and return those that are new. `seen` overrides the view's bytes."""
        fresh, own_storages = [], []
        for block in blocks_of(tensor):
            device, address, storage, part = block
            key = device, address
            record = self.found.get(key)
            if record is None:
                own = share(weight, self._users(storage._cdata)) if weight > 1 and self._users else weight
                record = self.found[key] = Storage(*key, storage.nbytes(), part, holder, own)
                record.origin = self._locate(block)
                fresh.append(record)
            own_storages.append(record)
            visible = bytes_of(part) if seen is None else seen
            record.covered += (record.size if visible is None else visible) * weight / record.weight
        self._by_tensor[id(tensor)] = (tensor, own_storages)
        return fresh

    def of(self, tensor: Any) -> list[Storage]:
        if id(tensor) in self._by_tensor:
            return self._by_tensor[id(tensor)][1]
        keys = ((block.device, block.address) for block in blocks_of(tensor))
        return [self.found[key] for key in keys if key in self.found]

    def claim_array(self, array: Any, holder: Holder, weight: float) -> Any:
        """Note the memory of a numpy array. Returns its base, where that is not an array."""
        kind = sys.modules["numpy"].ndarray
        base_of, size_of = kind.base.__get__, kind.nbytes.__get__
        owner = array
        while issubclass(type(base_of(owner)), kind):
            owner = base_of(owner)
        if base_of(owner) is not None:
            return base_of(owner)
        record = self._arrays.get(id(owner))
        if record is None:
            own = weight if owner is array else share(weight, interpreter.getrefcount(owner))
            record = self._arrays[id(owner)] = Storage("", 0, size_of(owner), owner, holder, own)
            holder.python_bytes += record.size * own
        record.covered += size_of(array) * weight / record.weight
        return None

    def settle(self) -> None:
        """Once all views are known, tell each holder what its own do not cover."""
        for record in (*self.found.values(), *self._arrays.values()):
            if not record.saved and record.covered < record.size:
                record.holder.pinned_bytes += (record.size - record.covered) * record.weight
