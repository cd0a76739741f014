"""Remember something about objects without keeping them alive."""

from __future__ import annotations

from typing import Any, Generic, TypeVar
from weakref import ref

V = TypeVar("V")
_FEWEST_PRUNED = 64


class WeakTable(Generic[V]):
    """Values by the identity of an object.

    `WeakKeyDictionary` would call the object's `__hash__`. It also runs Python code when an object dies, and
    an exception from a signal handler that lands there is dropped. Here the dead are cleared out later.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[ref[Any], V]] = {}
        self._prune_at = _FEWEST_PRUNED

    def __contains__(self, key: object) -> bool:
        entry = self._entries.get(id(key))
        return entry is not None and entry[0]() is key

    def get(self, key: object) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def __setitem__(self, key: object, value: V) -> None:
        if len(self._entries) >= self._prune_at:
            self.prune()
        self._entries[id(key)] = ref(key), value

    def __len__(self) -> int:
        """The count includes objects that have died since `prune`."""
        return len(self._entries)

    def prune(self) -> None:
        self._entries = {at: entry for at, entry in self._entries.copy().items() if entry[0]() is not None}
        self._prune_at = max(2 * len(self._entries), _FEWEST_PRUNED)

    def living(self) -> list[Any]:
        return [key for weak, _ in self._entries.copy().values() if (key := weak()) is not None]
