"""Names inside libraries that turn out to hold growing memory. Searching from all would take a second."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

from ...runtime.classes import ids, members_of, module_of, name_of
from .roots import LIBRARY_COST, MAIN, Root, namespace

_MOST = 24
_CONTAINERS = ids(list, dict, set, deque, OrderedDict, defaultdict)
# These grow because of imports and of what the recorder itself does.
_OURS = ("recorder", "_memviewer_recorder", "memviewer")
_SKIPPED = ("sys", "linecache", "re", "importlib", "typing", *_OURS, *MAIN)

Name = tuple[str, ...]
"""A module, and the attributes that lead from it to an object."""


class Libraries:
    def __init__(self) -> None:
        self._names: dict[Name, None] = {}
        self._lengths: dict[Name, int] = {}

    def _add(self, name: Name) -> None:
        if len(self._names) < _MOST:
            self._names[name] = None

    def add_names(self, module: str, targets: Collection[int]) -> None:
        for name, value in list(namespace(sys.modules.get(module)).items()):
            if id(value) in targets:
                self._add((module, name))

    def add_class(self, kind: type, targets: Collection[int]) -> None:
        for name, value in list(members_of(kind).items()):
            if id(value) in targets:
                self._add((module_of(kind), name_of(kind), name))

    def sweep(self, least: int) -> None:
        """Take up the containers in modules and classes that gained `least` items since the last sweep."""
        lengths = {name: len(value) for name, value in _containers() if value}
        gains = {name: length - self._lengths.get(name, 0) for name, length in lengths.items()}
        if self._lengths:
            for name in sorted(gains, key=gains.__getitem__, reverse=True)[:4]:
                if gains[name] >= least:
                    self._add(name)
        self._lengths = lengths

    def roots(self) -> Iterator[Root]:
        for module, *attributes in self._names:
            value: Any = namespace(sys.modules.get(module)).get(attributes[0])
            if len(attributes) > 1:
                value = members_of(value).get(attributes[1]) if issubclass(type(value), type) else None
            yield Root("global " + ".".join((module, *attributes)), value, "library", LIBRARY_COST / 2)


def _containers() -> Iterator[tuple[Name, Any]]:
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in _SKIPPED:
            continue
        for name, value in list(namespace(module).items()):
            kind = type(value)
            if id(kind) in _CONTAINERS:
                if name[:2] != "__":
                    yield (module_name, name), value
            elif kind is type and vars(value).get("__module__") == module_name:
                for attribute, held in list(vars(value).items()):
                    if id(type(held)) in _CONTAINERS and attribute[:2] != "__":
                        yield (module_name, name, attribute), held
