"""What lies beyond the program's names, for the walker in Python: libraries, running loops and garbage."""

from __future__ import annotations

import sys
import types
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from ...runtime.classes import has_member, ids, module_of, name_of
from ...runtime.unpatched import gc, interpreter
from .instances import gradient, is_instance, is_user_class, loaded_class
from .roots import namespace

_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.CodeType)
_SIZED = ids(list, tuple, dict, set, str, bytes, bytearray)
_TYPICAL_BYTES = 64


def library_variables(others: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yield the variables of all modules but `others`, and those of their classes."""
    for module_name, module in list(sys.modules.items()):
        for name, value in [] if module_name in others else list(namespace(module).items()):
            is_its_class = type(value) is type and module_of(value) == module_name
            members = [(f"{name}.{key}", held) for key, held in vars(value).items()] if is_its_class else []
            for path, held in members or [(name, value)]:
                if "__" not in str(path) and gc.is_tracked(held) and not issubclass(type(held), _CODE):
                    yield f"global {module_name}.{path}", held


def count_in_bulk(start: Any, seen: dict[int, Any]) -> tuple[int, list[Any]]:
    """Add what it leads to, short of code, to `seen`. Returns the bytes, and the tensors and arrays."""
    with_buffers = tuple(filter(None, (loaded_class("torch", "Tensor"), loaded_class("numpy", "ndarray"))))
    size, level = 0, [start]
    buffers: list[Any] = []
    while level:
        inner: list[Any] = []
        for value in level:
            if id(value) in seen or issubclass(type(value), _CODE):
                continue
            seen[id(value)] = None
            size += interpreter.getsizeof(value) if id(type(value)) in _SIZED else _TYPICAL_BYTES
            (buffers if issubclass(type(value), with_buffers) else inner).append(value)
        level = gc.get_referents(*inner)
    return size, buffers


def unreached_roots(own: list[Any]) -> list[tuple[str, str, Any]]:
    """Return objects that may need a root of their own, each with an origin and a name for its kind."""
    held, garbage = _sorted_out(gc.get_objects())
    ours, tensor = set(map(id, own)), loaded_class("torch", "Tensor")
    iterators = [value for value in held if has_member(type(value), "__next__") and id(value) not in ours]
    found = [("loop", name_of(type(value)), value) for value in iterators]
    found += [
        ("cycle", _kind_of_head(value), value) for value in sorted(_on_cycles(garbage), key=_rank_as_head)
    ]
    for value in held:
        if is_instance(value, tensor):
            found.append(
                ("grad-cycle" if getattr(gradient(value), "requires_grad", False) else "unknown", "", value)
            )
    return found


def _sorted_out(objects: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return those with a reference that no tracked object accounts for, and those that they do not reach."""
    incoming = Counter(map(id, gc.get_referents(*objects)))
    # The list has one reference to each, and so has the call that counts them.
    counts = list(map(interpreter.getrefcount, objects))
    held = [value for value, count in zip(objects, counts, strict=True) if count - 2 > incoming[id(value)]]
    dead = dict(zip(map(id, objects), objects, strict=True))
    level = held
    while level := [dead.pop(id(value)) for value in level if id(value) in dead and value is not objects]:
        level = gc.get_referents(*level)
    dead.pop(id(objects), None)
    return held, list(dead.values())


def _on_cycles(garbage: list[Any]) -> list[Any]:
    """Leave out what only hangs from a cycle."""
    left = {id(value): value for value in garbage}
    while ends := [
        key for key, value in left.items() if left.keys().isdisjoint(map(id, gc.get_referents(value)))
    ]:
        for key in ends:
            del left[key]
    return list(left.values())


def _rank_as_head(value: Any) -> int:
    """A cycle goes by the member that tells the user most. Lower is better."""
    if is_instance(value, loaded_class("torch._C", "_FunctionBase")):
        return 0
    if is_user_class(type(value)) and not is_instance(value, BaseException):
        return 1
    if type(value) is types.FrameType:
        return 2
    return 3 if type(value) is types.FunctionType else 4


def _kind_of_head(value: Any) -> str:
    if type(value) is types.FunctionType:
        return value.__qualname__
    return value.f_code.co_name if type(value) is types.FrameType else name_of(type(value))
