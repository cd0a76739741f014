"""The memory behind tensors and numpy arrays. Each storage counts once, for the first holder to reach it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...runtime.interruptions import reraise_if_interruption
from ...runtime.unpatched import interpreter
from ..base import Origin
from .edges import BLOCK
from .tree import Holder

Locate = Callable[[str, int, Any], Origin]
"""From a device, an address and the storage there to where and when it was made."""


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
        self._torch: Any = sys.modules.get("torch")
        core = getattr(self._torch, "_C", None)
        self._address, self._users = (getattr(core, n, None) for n in ("_data_address", "_storage_Use_Count"))
        self._by_tensor: dict[int, tuple[Any, list[Storage]]] = {}

    def blocks(self, tensor: Any) -> Iterator[tuple[tuple[str, int], Any, Any]]:
        """The key, storage and dense tensor of each block that a tensor owns."""
        torch = self._torch
        try:
            layout = tensor.layout
            for part in (tensor,) if layout is torch.strided else _sparse_parts(torch, tensor, str(layout)):
                storage = part.untyped_storage()
                # `data_ptr` would make a lazy copy real.
                address = self._address(part) if self._address else storage.data_ptr()
                device = str(storage.device)
                if address and device != "meta":
                    yield (device, address), storage, part
        except RuntimeError as error:
            # Wrapper subclasses, MKLDNN and vmap tensors have no storage of their own.
            reraise_if_interruption(error)

    def claim(self, tensor: Any, holder: Holder, weight: float, seen: int | None = None) -> list[Storage]:
        """Note a tensor's storages, and return those that are new. `seen` overrides the view's bytes."""
        fresh, own_storages = [], []
        for key, storage, part in self.blocks(tensor):
            record = self.found.get(key)
            if record is None:
                own = share(weight, self._users(storage._cdata)) if weight > 1 and self._users else weight
                record = self.found[key] = Storage(*key, storage.nbytes(), part, holder, own)
                record.origin = self._locate(*key, storage)
                fresh.append(record)
            own_storages.append(record)
            record.covered += (
                (part.numel() * part.element_size() if seen is None else seen) * weight / record.weight
            )
        self._by_tensor[id(tensor)] = (tensor, own_storages)
        return fresh

    def of(self, tensor: Any) -> list[Storage]:
        if id(tensor) in self._by_tensor:
            return self._by_tensor[id(tensor)][1]
        return [self.found[key] for key, _, _ in self.blocks(tensor) if key in self.found]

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


def _sparse_parts(torch: Any, tensor: Any, layout: str) -> tuple[Any, ...]:
    if "sparse" not in layout:
        return ()
    if layout.endswith("coo"):
        return tensor._indices(), tensor._values()
    with torch._C._AutoDispatchBelowAutograd():  # `no_grad` is Python, and an interruption can skip its exit.
        if layout.endswith("r"):
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
