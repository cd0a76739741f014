"""What an object refers to, for the walker in Python. The names are those of heap_objects.c."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ...runtime.classes import bases_of, ids, members_of, name_of
from ...runtime.unpatched import gc, threads
from .instances import LRU_CACHE, attributes, container_class, is_instance, loaded_class, own_dict
from .variables import variables

SAME = ""
"""The name of a part of its owner, such as a traceback's frame."""
_NAMED_KEYS, _LONGEST_KEY, _NAMED_ITEMS = 32, 40, 8
_FEWEST_SLOTS = 64
_OPTIMIZER_COST = 30
_NUMBERS = ids(int, float, bool)
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")
_FIELDS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    BaseException: ("__traceback__", "__context__", "__cause__", "args"),
}


class Edge(NamedTuple):
    name: str
    target: Any
    cost: int = 2


def edges(instance: Any, most: int) -> list[Edge]:
    """Return its references, with `most` of its items at most."""
    found = [*_attribute_edges(instance), *_special_edges(instance)]
    container = container_class(instance)
    if container is dict:
        return found + _entries(instance, most)
    if container is not None:
        return found + _items(instance, container, most)
    if id(type(instance)) in ids(types.FunctionType, types.FrameType, LRU_CACHE) or is_instance(
        instance, type
    ):
        return found
    named = {id(edge.target) for edge in found} | {id(own_dict(instance)), id(type(instance))}
    if is_instance(instance, loaded_class("torch.nn", "Module")):
        return found
    unnamed = (target for target in gc.get_referents(instance) if id(target) not in named)
    return found + [Edge(f".<{name_of(type(target))}>", target, 4) for target in unnamed]


def length_and_bound(instance: Any) -> tuple[int, int] | None:
    """For a container: its items, and the most that it takes, or 0."""
    container = container_class(instance)
    if container is None:
        return None
    length = container.__len__(instance)
    if container is deque:
        return length, vars(deque)["maxlen"].__get__(instance) or 0
    if container is list and length >= _FEWEST_SLOTS:
        used = [
            item for item in list.copy(instance) if item is not None and not (type(item) is int and not item)
        ]
        if len(used) < length and not (used and all(id(type(item)) in _NUMBERS for item in used)):
            return len(used), length  # Its slots were made in advance.
    return length, 0


def _attribute_edges(instance: Any) -> Iterator[Edge]:
    fields = dict(members_of(instance)) if is_instance(instance, type) else attributes(instance)
    is_module = is_instance(instance, loaded_class("torch.nn", "Module"))
    is_optimizer = is_instance(instance, loaded_class("torch.optim", "Optimizer"))
    for name, value in fields.items():
        if type(name) is not str:
            yield Edge("[*]", value)
        elif is_module and name in _MODULE_PARTS and is_instance(value, dict):
            for key, part in list(dict.items(value)):
                yield Edge(f"[{key}]" if str(key).isdigit() else f".{key}", part, 1)
        elif is_optimizer and name in ("param_groups", "state"):
            yield Edge(f".{name}", value, _OPTIMIZER_COST + (name == "state"))
        else:
            yield Edge(f".{name}", value, 3 if name.startswith("_") else 2)


def _entries(mapping: dict[Any, Any], most: int) -> list[Edge]:
    pairs = list(islice(dict.items(mapping), max(most, _NAMED_KEYS + 1)))
    if len(pairs) <= _NAMED_KEYS and all(type(key) is str and len(key) <= _LONGEST_KEY for key, _ in pairs):
        return [Edge(f"[{key!r}]", value) for key, value in pairs]
    return [edge for key, value in pairs for edge in (Edge(".keys()[*]", key, 4), Edge("[*]", value))]


def _items(instance: Any, container: Any, most: int) -> list[Edge]:
    if type(instance) is tuple and len(gc.get_referents(instance)) < len(instance):
        return []  # Another thread is still filling it, and reading an empty slot would crash.
    items = list(islice(container.__iter__(instance), most))
    if container is tuple:
        fields = next(
            (
                members_of(base)["_fields"]
                for base in bases_of(type(instance))
                if "_fields" in members_of(base)
            ),
            None,
        )
        if type(fields) is tuple and len(fields) == len(items):
            return [Edge(f".{field}", item) for field, item in zip(fields, items, strict=True)]
        if len(items) <= _NAMED_ITEMS:
            return [Edge(f"[{index}]", item) for index, item in enumerate(items)]
    return [Edge("[*]", item) for item in items]


def _special_edges(instance: Any) -> Iterator[Edge]:
    kind = type(instance)
    for base, names in _FIELDS.items():
        if is_instance(instance, base):
            yield from (Edge(f".{name}", members_of(base)[name].__get__(instance)) for name in names)
    if kind is types.FunctionType:
        yield from _function_edges(instance)
    elif kind is types.FrameType:
        function = instance.f_code.co_name
        yield from (
            Edge(f" > {function}() local {name}", value) for name, value in variables(instance).items()
        )
        yield Edge(SAME, instance.f_back)
    elif kind is types.TracebackType:
        yield from (Edge(SAME, instance.tb_frame), Edge(SAME, instance.tb_next))
    elif kind is types.GeneratorType:
        yield Edge(SAME, instance.gi_frame)
    elif kind is LRU_CACHE:
        for target in gc.get_referents(instance):
            held = gc.get_referents(target) if type(target) is dict else [target]
            if target is not vars(instance):
                yield from (Edge(".<cache>[*]", value) for value in held if not callable(value))
    elif is_instance(instance, threads._local):
        by_thread = (found for found in gc.get_referents(instance) if type(found) is dict)
        for fields in (value for found in by_thread for value in list(found.values()) if type(value) is dict):
            yield from (Edge(f".{name}", value) for name, value in list(fields.items()))


def _function_edges(function: types.FunctionType) -> Iterator[Edge]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield from (Edge(f" closure {name}", content) for content in gc.get_referents(cell))
    positional = code.co_varnames[: code.co_argcount]
    defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield Edge(f" default {name}", value)
