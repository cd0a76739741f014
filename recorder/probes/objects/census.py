"""Tensors that no searched name reaches: find them, and find out from behind what keeps them."""

from __future__ import annotations

import itertools
import sys
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ...runtime.classes import bases_of, has_member, module_of, name_of, takes_weak_references
from ...runtime.frames import OWN_FOLDER
from ...runtime.tensors import blocks_of, shape_of
from ...runtime.unpatched import gc, interpreter, time
from ...runtime.weak import WeakTable
from ..base import Origin
from .edges import is_user_class, spread
from .libraries import Libraries
from .roots import LIBRARY_COST, Root, namespace
from .search import Search, gradient, loaded_class
from .storages import Locate, Storages
from .tree import descend, dismantle

_MOST_PER_KIND = 192
_TRACED_PER_SAMPLE = 2
_LEVELS, _WIDEST = 24, 300
_GRAD_CYCLE = "cycle from backward(create_graph=True): tensor"
_MOST_LOOPS = 8
_MOST_CLASSES = 32
"""The time of a search for instances grows with the number of classes."""
_UNKNOWN = "tensors that no name reaches"


class _Name(NamedTuple):
    origin: str
    root: str
    rest: str
    members: int
    """How many there were when it was looked for."""


def _signature(device: str, origin: Origin, tensor: Any, by_line: bool = True) -> Hashable:
    line = next((frame[:2] for frame in origin.stack if frame.user), None) if by_line else None
    return line or (device, str(tensor.dtype), len(shape_of(tensor) or ()))


class Census:
    def __init__(self, locate: Locate, libraries: Libraries) -> None:
        self._locate, self._libraries = locate, libraries
        self._names: dict[Hashable, _Name] = {}
        self._objects: WeakTable[None] = WeakTable()
        self._loops: list[weakref.ref[Any]] = []

    def roots(self) -> Iterator[Root]:
        """What only a running `for` holds, once memory has been seen to grow out of reach."""
        self._loops = [loop for loop in self._loops if loop() is not None]
        for iterator in (loop() for loop in self._loops):
            yield Root(f"the {name_of(type(iterator))} of a running loop", iterator, "user", LIBRARY_COST)
        for found in self._objects.living():
            yield Root(f"the {name_of(type(found))} object", found, "user", LIBRARY_COST)

    def find_unnamed_objects(self, search: Search, namespaces: list[dict[str, Any]]) -> None:
        """A data set that is made in the head of a `for` has no variable. Later searches start there."""
        values = (value for names in namespaces for value in list(names.values()))
        kinds = [value for value in values if issubclass(type(value), type) and is_user_class(value)]
        datasets = [loaded_class("torch.utils.data", "Dataset")]
        for kind in datasets:
            datasets += type.__subclasses__(kind)
        wanted = {id(kind): kind for kind in (*kinds[:_MOST_CLASSES], *datasets[:_MOST_CLASSES])}
        instances: dict[int, list[Any]] = {}
        for found in gc.get_referrers(*wanted.values()):
            if id(type(found)) in wanted and takes_weak_references(type(found)):
                instances.setdefault(id(type(found)), []).append(found)
        # Many of one class are items that were not looked at, or garbage.
        for found, *others in instances.values():
            if not others and id(found) not in search.seen and len(self._objects) < _MOST_LOOPS:
                self._objects[found] = None

    def unreached(self, search: Search) -> list[Any]:
        kinds = [search.tensor]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        found = gc.get_referrers(*kinds)
        return [o for o in found if issubclass(type(o), search.tensor) and id(o) not in search.seen]

    def add_grad_cycles(self, search: Search, tensors: list[Any]) -> None:
        """A leaf whose gradient's graph points back at it: a cycle in C++ that no collector sees."""
        plain = [t for t in tensors if t.requires_grad and t._base is None and t.is_leaf]
        # Ours are the two lists, the loop and the call. One more may be the tensor's own, from C++.
        leaves = [
            t
            for t in plain
            if getattr(gradient(t), "requires_grad", False) and interpreter.getrefcount(t) <= 5
        ]
        if leaves:
            search.push(search.root(_GRAD_CYCLE, "grad-cycle"), [(leaf, 1.0) for leaf in leaves])
            search.run()

    def add_rest(self, search: Search, tensors: list[Any]) -> None:
        storages = search.storages
        # What lies in the parts of containers and graphs that were skipped looks like what lies beside it.
        skipped = {
            _signature(storage.device, storage.origin, storage.tensor, by_line)
            for storage in storages.found.values()
            if storage.holder.estimated
            for by_line in (True, False)
        }
        kinds: dict[Hashable, list[tuple[int, int, Any]]] = {}
        picked = spread(len(tensors), 20 * _MOST_PER_KIND)
        for tensor in (tensors[index] for index in picked):
            for block in blocks_of(tensor):
                device, address, storage, part = block
                if (device, address) not in storages.found and id(tensor) not in search.seen:
                    origin = self._locate(block)
                    if (signature := _signature(device, origin, part)) not in skipped:
                        kinds.setdefault(signature, []).append((origin.step or 0, storage.nbytes(), tensor))
                    break
        traces = _TRACED_PER_SAMPLE if search.complete else 0
        for signature, members in sorted(
            kinds.items(), key=lambda kind: -sum(size for _, size, _ in kind[1])
        ):
            members.sort(key=lambda member: (member[0], -member[1]))
            name = self._names.get(signature)
            stale = name is None or (name.origin == "unknown" and len(members) >= 4 * name.members)
            if traces and len(members) > 1 and stale:
                traces -= 1
                ours = {id(tensors), *(id(member) for group in kinds.values() for member in group)}
                name = self._trace(search, members[0][2], ours, len(members))
                if name is not None:
                    self._names[signature] = name
            holder = search.root(name.root, name.origin) if name else search.root(_UNKNOWN, "unknown")
            holder = holder.child(name.rest) if name and name.rest else holder
            search.push(holder, [(tensor, len(tensors) / len(picked)) for _, _, tensor in members])
        search.run()

    def _trace(self, search: Search, tensor: Any, ours: set[int], count: int) -> _Name | None:
        """Follow referrers back until a library's name or a closed cycle shows. None: out of time."""
        modules = {id(namespace(module)): name for name, module in list(sys.modules.items())}
        found: dict[int, Any] = {id(tensor): tensor}
        refers_to: dict[int, set[int]] = {}
        level: tuple[Any, ...] = (tensor,)
        unknown = _Name("unknown", _UNKNOWN, "", count)
        for _ in range(_LEVELS):
            if time.thread_time() > search.deadline + 0.5:
                return None
            referrers = gc.get_referrers(*level)
            fresh = []
            for referrer in referrers:
                if referrer is level or referrer is found or id(referrer) in ours or _is_ours(referrer):
                    continue
                if id(referrer) in search.seen:
                    return unknown
                targets = {id(target) for target in gc.get_referents(referrer)} & found.keys()
                if id(referrer) in modules:
                    self._libraries.add_names(modules[id(referrer)], targets)
                    return unknown
                if issubclass(type(referrer), type):
                    self._libraries.add_class(referrer, found.keys())
                    return unknown
                refers_to.setdefault(id(referrer), set()).update(targets)
                if id(referrer) not in found:
                    fresh.append(referrer)
            level = tuple(fresh)
            del referrers, fresh
            found.update((id(referrer), referrer) for referrer in level)
            if not level:
                loop = self._name_loop(found, refers_to, count)
                return loop or self._name_cycle(search, tensor, found, refers_to, count) or unknown
            if len(level) > _WIDEST:
                break
        return unknown

    def _name_loop(self, found: dict[int, Any], refers_to: dict[int, set[int]], count: int) -> _Name | None:
        """A `for` keeps its iterator on the interpreter's stack, which the collector does not show."""
        tops = found.keys() - set().union(*refers_to.values())
        if not any(has_member(type(found[top]), "__next__") for top in tops):
            return None
        iterators = [value for value in found.values() if has_member(type(value), "__next__")]
        if any(type(value) is itertools.cycle for value in iterators):
            return _Name("loop", "the itertools.cycle of a running loop", "", count)
        outermost = next((value for value in iterators[::-1] if takes_weak_references(type(value))), None)
        if outermost is not None and len(self._loops) < _MOST_LOOPS:
            self._loops.append(weakref.ref(outermost))
        return _Name("unknown", _UNKNOWN, "", 0 if outermost is not None else count)

    def _name_cycle(
        self, search: Search, tensor: Any, found: dict[int, Any], refers_to: dict[int, set[int]], count: int
    ) -> _Name | None:
        members = [found[key] for key in found if _reaches(refers_to, key, key)]
        if not members:
            return None
        anonymous = (dict, list, tuple, types.CellType, types.MethodType, types.TracebackType, search.tensor)
        head = min(members, key=lambda one: (issubclass(type(one), anonymous), not is_user_class(type(one))))
        forward = Search(Storages(lambda *_: Origin((), None)), float("inf"))
        forward.add(Root(_describe(head), head, "cycle", 0.0))
        forward.run()
        holder = forward.seen.get(id(tensor))
        rest = holder.path[len(_describe(head)) :] if holder else ""
        dismantle(descend(list(forward.roots.values())))
        return _Name("cycle", _describe(head), rest, count)


def _reaches(refers_to: dict[int, set[int]], start: int, goal: int) -> bool:
    reached: set[int] = set()
    stack = [start]
    while stack:
        for target in refers_to.get(stack.pop(), set()) - reached:
            reached.add(target)
            stack.append(target)
    return goal in reached


def _is_ours(value: object) -> bool:
    if type(value) is types.FrameType:
        return value.f_code.co_filename.startswith(OWN_FOLDER)
    return module_of(type(value)).startswith(__package__)


def _describe(value: Any) -> str:
    kind = type(value)
    if kind is types.FunctionType:
        return f"cycle through function {value.__qualname__.replace('<locals>.', '')}"
    if kind is types.FrameType:
        return f"cycle through a finished call of {value.f_code.co_name}()"
    if any(name_of(base) == "FunctionCtx" for base in bases_of(kind)):
        return f"cycle through {name_of(kind)} ctx"
    return f"cycle through {name_of(kind)}"
