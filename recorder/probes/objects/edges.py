"""What an object refers to, and by which name. None of the object's own code is run."""

from __future__ import annotations

import _thread
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ...runtime.classes import (
    HEAP_TYPE,
    bases_of,
    flags_of,
    ids,
    members_of,
    module_of,
    name_of,
    qualified_name_of,
    size_of,
)
from ...runtime.frames import OWN_FOLDER, is_user_file
from ...runtime.interruptions import reraise_if_interruption
from ...runtime.unpatched import gc
from .preallocated import Fill, fill
from .roots import MAIN, namespace
from .variables import variables

BLOCK = 16
"""Of a large container, runs of this many neighbours are looked at."""
_NAMED_KEYS, _NAMED_ITEMS = 32, 8
_LONGEST_ITERATION = 20_000
_IMMUTABLE_TYPE, _HAS_GC = 1 << 8, 1 << 14
_CACHE = type(functools.lru_cache(len))
_OBJECT_HEADER = 16
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ENDS = (types.ModuleType, types.CodeType, property, types.GetSetDescriptorType, types.MemberDescriptorType)
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")


class Edge(NamedTuple):
    name: str
    targets: Sequence[Any]
    scale: float = 1.0
    """How many objects each target stands for."""
    cost: float = 1.0


def spread(length: int, limit: int) -> Sequence[int]:
    """At most about `limit` indexes: evenly spaced runs, with the first and the last."""
    if length <= limit:
        return range(length)
    runs = max(limit // BLOCK, 2)
    width = min(BLOCK, limit // 2)
    return [run * (length - width) // (runs - 1) + offset for run in range(runs) for offset in range(width)]


def home(kind: type) -> str:
    """The file that defines a class, or nothing."""
    name = module_of(kind)
    file = namespace(sys.modules.get(name)).get("__file__")
    return file if type(file) is str and flags_of(kind) & HEAP_TYPE else ""


def is_user_class(kind: type) -> bool:
    file = home(kind)
    return module_of(kind) in MAIN or (file.endswith(".py") and is_user_file(file))


def _has_native_fields(kind: type) -> bool:
    native = flags_of(kind) & _IMMUTABLE_TYPE or "__pyx_vtable__" in members_of(kind)
    return bool(native and flags_of(kind) & _HAS_GC)


class Layout:
    """How to read the instances of one class."""

    def __init__(self, kind: type) -> None:
        bases = bases_of(kind)
        base_ids = ids(*bases)
        self.container: Any = next((base for base in _CONTAINERS if id(base) in base_ids), None)
        self.opaque = issubclass(kind, _ENDS) or home(kind).startswith(OWN_FOLDER)
        self.size = size_of(kind) + _OBJECT_HEADER
        self._fields = next(
            (members_of(base)["_fields"] for base in bases if "_fields" in members_of(base)), None
        )
        self._special = next((read for base, read in _SPECIAL.items() if id(base) in base_ids), None)
        self._module = any(module_of(base) == "torch.nn.modules.module" for base in bases)
        python = [members_of(base) for base in bases if flags_of(base) & HEAP_TYPE]
        self._slots = [
            (name, slot)
            for names in python
            if "__slots__" in names
            for name, slot in names.items()
            if type(slot) is types.MemberDescriptorType
        ]
        found = next((members_of(base)["__dict__"] for base in bases if "__dict__" in members_of(base)), None)
        plain = id(type(found)) in ids(types.GetSetDescriptorType, types.MemberDescriptorType)
        self._dict = found if plain and id(type) not in base_ids else None
        # A class in Python may build on one in C or Cython, whose fields only the collector shows.
        hidden = not (self._slots or self._dict) or any(map(_has_native_fields, bases))
        self._referents = hidden and not (self.container or self._special) and bool(flags_of(kind) & _HAS_GC)
        self._class = kind if "<locals>" in qualified_name_of(kind) and is_user_class(kind) else None

    def attributes(self, instance: Any) -> dict[str, Any]:
        return {**(self._dict.__get__(instance) if self._dict else {}), **self.slots(instance)}

    def slots(self, instance: Any) -> dict[str, Any]:
        found = {}
        for name, slot in self._slots:
            try:
                found[name] = slot.__get__(instance)
            except AttributeError as error:
                reraise_if_interruption(error)
        return found

    def edges(self, instance: Any, limit: int) -> Iterator[Edge]:
        attributes = self.attributes(instance) if self._dict or self._slots else {}
        if self.container is dict:
            yield from _entries(instance, limit)
        elif self.container is not None:
            yield from self._items(instance, limit)
        elif self._special is not None:
            yield from self._special(instance, limit)
        elif self._referents:
            own = (self._dict.__get__(instance) if self._dict else None, *attributes.values())
            yield from _referents(instance, limit, set(map(id, own)))
        if self._module:
            yield from _module_parts(attributes)
        yield from named(attributes)
        if self._class is not None:
            yield Edge(".__class__", (self._class,), cost=2.0)

    def _items(self, instance: Any, limit: int) -> Iterator[Edge]:
        base = self.container
        length = base.__len__(instance)
        if (
            type(instance) is tuple
            and length <= _LONGEST_ITERATION
            and len(gc.get_referents(instance)) < length
        ):
            return  # Another thread is still filling it, and reading an empty slot would crash.
        if base is tuple and type(self._fields) is tuple and len(self._fields) == length:
            yield from named(dict(zip(self._fields, tuple.__iter__(instance), strict=True)))
        elif base is tuple and length <= _NAMED_ITEMS:
            yield from (Edge(f"[{i}]", (item,)) for i, item in enumerate(tuple.__iter__(instance)))
        elif length := filled.reach if (filled := _fill(instance, base)) else length:
            if length <= limit or base in (set, frozenset):
                items = list(islice(base.__iter__(instance), min(length, limit)))
            else:
                items = [base.__getitem__(instance, index) for index in spread(length, limit)]
            yield Edge("[*]", items, length / len(items))


def _fill(instance: Any, container: Any) -> Fill | None:
    if container is not list:
        return None
    return fill(functools.partial(list.__getitem__, instance), list.__len__(instance))


def named(attributes: dict[str, Any]) -> Iterator[Edge]:
    for name, value in attributes.items():
        if value is not None and type(name) is str:
            yield Edge("." + name, (value,), 1.0, 1.5 if name[:1] == "_" else 1.0)


def _module_parts(attributes: dict[str, Any]) -> Iterator[Edge]:
    """As the user writes them: `model[0].weight`, not `model._modules['0']._parameters['weight']`."""
    for part in _MODULE_PARTS:
        if issubclass(type(attributes.get(part)), dict):
            for name, value in list(dict.items(attributes.pop(part))):
                yield Edge(f"[{name}]" if str(name).isdigit() else f".{name}", (value,), cost=0.5)


def _entries(mapping: dict[Any, Any], limit: int) -> Iterator[Edge]:
    length = dict.__len__(mapping)
    if length > _LONGEST_ITERATION:
        # Going through it would write every reference count, which un-shares a forked worker's pages.
        ends = (dict.items(mapping), reversed(dict.items(mapping)))
        pairs = [pair for end in ends for pair in islice(end, limit // 2)]
    else:
        pairs = list(dict.items(mapping))
    if length <= _NAMED_KEYS and all(type(key) is str and len(key) <= 40 for key, _ in pairs):
        yield from (Edge(f"[{key!r}]", (value,)) for key, value in pairs)
        return
    pairs = [pairs[index] for index in spread(len(pairs), limit)]
    yield Edge("[*]", [value for _, value in pairs], length / len(pairs))
    yield Edge(".keys()[*]", [key for key, _ in pairs], length / len(pairs), 2.0)


def _some(name: str, found: list[Any], limit: int) -> Iterator[Edge]:
    if found:
        targets = [found[index] for index in spread(len(found), limit)]
        yield Edge(name, targets, len(found) / len(targets))


def _referents(instance: object, limit: int, named: set[int]) -> Iterator[Edge]:
    """For iterators, queues and other objects written in C, whose fields have no names."""
    found = [t for t in gc.get_referents(instance) if id(t) not in named and not issubclass(type(t), type)]
    if len(found) > _NAMED_ITEMS:
        # A link to the next block of items does not stand for others, as the items do.
        yield from _some("[*]", [target for target in found if type(target) is not type(instance)], limit)
        found = [target for target in found if type(target) is type(instance)][:_NAMED_ITEMS]
    yield from (Edge(f".<{name_of(type(target))}>", (target,)) for target in found)


def _thread_local(local: object, limit: int) -> Iterator[Edge]:
    for by_thread in gc.get_referents(local):
        for attributes in list(by_thread.values()) if type(by_thread) is dict else ():
            if type(attributes) is dict:
                yield from named(dict(attributes))


def _cache(wrapper: Any, limit: int) -> Iterator[Edge]:
    found, own = [], vars(wrapper)
    for target in gc.get_referents(wrapper):
        if type(target) is not dict:
            found.append(target)
        elif target is not own and wrapper.cache_info().maxsize is None:
            found += gc.get_referents(target)
    yield from _some(".<cache>[*]", [target for target in found if not callable(target)], limit)


def _function(function: Any, limit: int) -> Iterator[Edge]:
    if function.__code__.co_filename.startswith(OWN_FOLDER):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Edge(f" closure {name}", gc.get_referents(cell))
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
    for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield Edge(f" default {name}", (value,))


def _class(kind: type, limit: int) -> Iterator[Edge]:
    for base in filter(is_user_class, bases_of(kind)):
        for name, value in list(members_of(base).items()):
            if name in ("__init__", "__call__", "__getitem__") or not name.startswith(("__", "_abc_")):
                yield Edge("." + name, (value,))


def _frame(frame: types.FrameType | None, limit: int) -> Iterator[Edge]:
    if frame is not None:
        for name, value in variables(frame).items():
            yield Edge(f" > {frame.f_code.co_name}() local {name}", (value,))


def _traceback(traceback: types.TracebackType | None, limit: int) -> Iterator[Edge]:
    frames: list[types.FrameType] = []
    while traceback is not None and len(frames) < limit:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    # A frame also keeps the frames that called it.
    frame = frames[0].f_back
    while frame is not None and len(frames) < limit:
        frames.append(frame)
        frame = frame.f_back
    yield Edge("", frames, cost=0.0)


def _fields(base: type, *names: str) -> Callable[[Any, int], Iterator[Edge]]:
    return lambda instance, limit: (
        Edge("." + name, (members_of(base)[name].__get__(instance),)) for name in names
    )


def _frame_of(name: str) -> Callable[[Any, int], Iterator[Edge]]:
    return lambda generator, limit: iter([Edge("", (getattr(generator, name),), cost=0.0)])


_SPECIAL: dict[type, Callable[[Any, int], Iterator[Edge]]] = {
    type: _class,
    _CACHE: _cache,
    _thread._local: _thread_local,
    types.FunctionType: _function,
    types.FrameType: _frame,
    types.TracebackType: _traceback,
    types.GeneratorType: _frame_of("gi_frame"),
    types.CoroutineType: _frame_of("cr_frame"),
    types.AsyncGeneratorType: _frame_of("ag_frame"),
    types.MethodType: _fields(types.MethodType, "__self__", "__func__"),
    types.BuiltinMethodType: _fields(types.BuiltinMethodType, "__self__"),
    staticmethod: _fields(staticmethod, "__func__"),
    classmethod: _fields(classmethod, "__func__"),
    functools.partial: _fields(functools.partial, "func", "args", "keywords"),
    BaseException: _fields(BaseException, "__traceback__", "__context__", "__cause__", "args"),
}


def capacity(instance: Any, layout: Layout) -> tuple[int, int | None] | None:
    """For a container: its length, and the most that it takes if it knows."""
    if filled := _fill(instance, layout.container):
        return filled.used, list.__len__(instance)
    if layout.container is not None:
        bound = vars(deque)["maxlen"].__get__(instance) if layout.container is deque else None
        return layout.container.__len__(instance), bound
    if type(instance) is _CACHE:
        info = instance.cache_info()
        return info.currsize, info.maxsize
    return None
