"""Facts about the program's classes, read without running a metaclass's code.

`kind.__name__` and `vars(kind)` go through the metaclass's `__getattribute__`. Comparing or hashing a class,
as `kind in (list, dict)` does, goes through its `__eq__` and `__hash__`: compare `id`s, or use `is`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

_of_type = vars(type)

name_of: Callable[[type], str] = _of_type["__name__"].__get__
qualified_name_of: Callable[[type], str] = _of_type["__qualname__"].__get__
bases_of: Callable[[type], tuple[type, ...]] = _of_type["__mro__"].__get__
"""The class itself comes first."""
members_of: Callable[[type], Mapping[str, Any]] = _of_type["__dict__"].__get__
flags_of: Callable[[type], int] = _of_type["__flags__"].__get__
size_of: Callable[[type], int] = _of_type["__basicsize__"].__get__
takes_weak_references: Callable[[type], int] = _of_type["__weakrefoffset__"].__get__

HEAP_TYPE = 1 << 9


def module_of(kind: type) -> str:
    if flags_of(kind) & HEAP_TYPE:
        name = members_of(kind).get("__module__")
    else:
        name = _of_type["__module__"].__get__(kind)
    return name if type(name) is str else ""


def member_names(kind: type) -> set[str]:
    """The names that a class defines or inherits."""
    return {name for base in bases_of(kind) for name in members_of(base)}


def has_member(kind: type, name: str) -> bool:
    return any(name in members_of(base) for base in bases_of(kind))


def ids(*kinds: type) -> frozenset[int]:
    return frozenset(map(id, kinds))
