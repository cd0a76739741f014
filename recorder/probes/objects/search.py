"""Search outwards from the program's names, shortest paths first."""

from __future__ import annotations

import builtins
import heapq
import io
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import Any

from ...runtime.classes import ids, module_of
from ...runtime.interruptions import reraise_if_interruption
from ...runtime.isolation import is_being_set
from ...runtime.tensors import is_uncoalesced, shape_of
from ...runtime.unpatched import gc, interpreter, time
from .edges import BLOCK, Edge, Layout, capacity, named, spread
from .large_items import LargeItems, Scales
from .preallocated import fill
from .roots import Root
from .storages import Storages, share
from .tree import Holder

_PER_PATH = 192
"""Objects looked at for one path. More are estimated from these."""
_PER_ROOT = 3000
"""Once this many are seen below one root, the deep parts of its items get `_PER_CROWDED_PATH`."""
_PER_CROWDED_PATH = 2
_MOST_OBJECTS = 30_000
_LARGE_ATOM = 1024
_TENSOR_HEADER = 380
_ARRAY_HEADER = 128
# An optimizer refers to the parameters too, but users know them by the model's path.
_OPTIMIZER_COST = 15.0
_NUMBERS = ids(int, float, complex, bool)
_TEXTS = ids(str, bytes, bytearray)
_PLAIN = ids(list, tuple, dict, set, OrderedDict, deque)

Entry = tuple[Any, float]
"""An object, and how many it stands for."""


class _Absent:
    """Stands for a class of a library that the program has not imported."""


def loaded_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, _Absent)


class Search:
    def __init__(
        self,
        storages: Storages,
        deadline: float,
        running: Iterable[FrameType] = (),
        large_items: LargeItems | None = None,
    ) -> None:
        self._large_items = large_items
        self.roots: dict[str, Holder] = {}
        self.complete = True
        self.seen: dict[int, Holder] = {}
        self.attached: dict[Holder, list[Entry]] = {}
        """Tensors with a `grad_fn`."""
        self.modules: list[tuple[Any, Holder]] = []
        self.optimizers: list[Any] = []
        self.storages, self.deadline = storages, deadline
        self._kept: list[Any] = []  # So that no `id` in `seen` is used again.
        self._skipped = {id(value) for value in (*running, vars(builtins), sys.modules)}
        self._pending: dict[Holder, list[Entry]] = {}
        self._queue: list[tuple[float, int, Holder]] = []
        self._turns = 0
        self._layouts: dict[int, Layout] = {}
        self.tensor = loaded_class("torch", "Tensor")
        self._module = loaded_class("torch.nn", "Module")
        self._optimizer = loaded_class("torch.optim", "Optimizer")
        self._array, self._scalar = loaded_class("numpy", "ndarray"), loaded_class("numpy", "generic")

    def root(self, name: str, origin: str, cost: float = 0.0) -> Holder:
        if name not in self.roots:
            self.roots[name] = Holder(None, name, origin, cost)
        return self.roots[name]

    def add(self, root: Root) -> None:
        kind = type(root.value)
        small = id(kind) in _NUMBERS or (id(kind) in _TEXTS and len(root.value) < _LARGE_ATOM)
        if (
            root.value is not None
            and not small
            and not _is_inert(root.value)
            and not self.layout(kind).opaque
        ):
            self.push(self.root(root.name, root.origin, root.cost), [(root.value, 1.0)])

    def push(self, holder: Holder, entries: list[Entry], delay: float = 0.0) -> None:
        if holder in self._pending:
            self._pending[holder] += entries
        else:
            self._pending[holder] = entries
            self._turns += 1
            heapq.heappush(self._queue, (holder.cost + delay, self._turns, holder))

    def run(self) -> None:
        while self._queue:
            if len(self.seen) > _MOST_OBJECTS or time.thread_time() > self.deadline:
                self.complete = False
                for holder in self._pending:
                    holder.estimated = True
                self._queue, self._pending = [], {}
                return
            holder = heapq.heappop(self._queue)[2]
            entries = self._pending.pop(holder)
            most = _PER_CROWDED_PATH if _is_crowded(holder) else _PER_PATH
            if len(entries) > most and not holder.exact:
                entries = _thinned(entries, most)
            holder.root.below += 0 if holder.exact else len(entries) - 1
            limit = _MOST_OBJECTS if holder.exact else max(BLOCK, _PER_PATH // len(entries))
            for value, weight in entries:
                if (first := self.seen.get(id(value))) is not None:
                    first.note_other_path(holder)
                elif id(value) not in self._skipped:
                    try:
                        self._visit(holder, value, weight, limit)
                    except Exception as error:
                        reraise_if_interruption(error)
                        holder.estimated = True  # One odd or changing object must not cost the sample.

    def layout(self, kind: type) -> Layout:
        if (layout := self._layouts.get(id(kind))) is None:
            layout = self._layouts[id(kind)] = Layout(kind)
            self._kept.append(kind)
        return layout

    def _visit(self, holder: Holder, value: Any, weight: float, limit: int) -> None:
        kind = type(value)
        if weight > 1:
            weight, holder.estimated = share(weight, interpreter.getrefcount(value) - 4), True
        self.seen[id(value)] = holder
        self._kept.append(value)
        holder.objects += weight
        holder.visited += 1
        if holder.kind is None:
            holder.kind, holder.example = kind, value
        if issubclass(kind, self.tensor):
            self._visit_tensor(holder, value, weight)
        elif issubclass(kind, self._array):
            self._visit_array(holder, value, weight, limit)
        elif kind is io.StringIO and not value.closed:
            holder.python_bytes += value.tell() * weight  # It leaves its buffer out of its size.
            holder.note_items(value.tell(), None, weight)
        elif id(kind) in _TEXTS or module_of(kind) in ("array", "_io"):
            holder.python_bytes += interpreter.getsizeof(value) * weight
        else:
            self._visit_object(holder, value, weight, limit)

    def _visit_object(self, holder: Holder, value: Any, weight: float, limit: int) -> None:
        kind = type(value)
        layout = self.layout(kind)
        if issubclass(kind, self._module):
            self.modules.append((value, holder))
        elif issubclass(kind, self._optimizer):
            self.optimizers.append(value)
            _prepare_optimizer(holder, layout.attributes(value).get("param_groups", ()))
        size = layout.size
        if (filled := capacity(value, layout)) is not None:
            holder.note_items(*filled, weight)
            if layout.container is not None:
                size = layout.container.__sizeof__(value) + 16
        edges = [] if layout.opaque else list(layout.edges(value, limit))
        if weight == 1 and layout.container is not None and any(edge.scale > 1 for edge in edges):
            edges = self._by_size(holder, value, layout.container, limit, edges)
        if not holder.container:
            size += 8 * len(edges)
        holder.python_bytes += size * weight
        if self._follow(holder, edges, weight):
            holder.number_bytes += size * weight

    def _by_size(
        self, holder: Holder, container: Any, base: Any, limit: int, edges: list[Edge]
    ) -> list[Edge]:
        """Where the items differ much in size, those of each size are sampled apart."""
        if self._large_items is None or not self._large_items.wants(holder.path):
            return edges
        # Half of the time that is left, so that the search itself can end.
        deadline = (time.thread_time() + self.deadline) / 2
        scales = Scales(self.seen, self._array, self.tensor)
        better = self._large_items.edges(holder.path, container, base, scales, limit, deadline)
        return [*better, *(edge for edge in edges if edge.name != "[*]")] if better else edges

    def _follow(self, holder: Holder, edges: Iterable[Edge], weight: float) -> bool:
        """Queue the targets, and count small values on the spot. True when there are only numbers."""
        only_numbers = True
        for name, targets, scale, cost in edges:
            each, entries = weight * scale, []
            holder.estimated |= scale > 1
            for target in targets:
                kind = type(target)
                number = id(kind) in _NUMBERS or (id(kind) not in _PLAIN and issubclass(kind, self._scalar))
                if number or (id(kind) in _TEXTS and len(target) < _LARGE_ATOM):
                    # Split among those who refer to it. Three of the references are ours.
                    owners = max(interpreter.getrefcount(target) - 3, 1)
                    size = interpreter.getsizeof(target) * each / owners
                    holder.python_bytes += size
                    holder.number_bytes += size if number else 0
                    only_numbers &= number or owners > 2
                elif target is not None and (target if id(kind) in _PLAIN else not _is_inert(target)):
                    entries.append((target, each))
            if entries:
                only_numbers = False
                self._descend(holder, name, cost, entries)
        return only_numbers

    def _descend(self, holder: Holder, name: str, cost: float, entries: list[Entry]) -> None:
        # Fold `node.next.next` and `node.children[*].children[*]` into one path each.
        kind = type(entries[0][0])
        if name not in holder.children and id(kind) not in _PLAIN and not issubclass(kind, self._module):
            above: Holder | None = holder
            for _ in range(3):
                if above is not None and above.name == name and above.kind is kind:
                    self.push(above, entries, delay=holder.cost + cost - above.cost + above.visited / 100)
                    return
                above = above and above.parent
        self.push(holder.child(name, cost), entries)

    def _visit_tensor(self, holder: Holder, tensor: Any, weight: float, seen: int | None = None) -> None:
        holder.tensors += weight
        holder.python_bytes += _TENSOR_HEADER * weight
        holder.sparse |= is_uncoalesced(tensor)
        fresh = self.storages.claim(tensor, holder, weight, seen)
        for storage in fresh:
            holder.tensor_bytes += storage.size * storage.weight
            holder.note_block(storage.device, storage.size * storage.weight, *storage.origin)
        if not fresh:
            for storage in self.storages.of(tensor):
                storage.holder.note_other_path(holder)
        own = next((found for found in gc.get_referents(tensor) if type(found) is dict), {})
        attributes = {**own, **self.layout(type(tensor)).slots(tensor)}
        subject = graph_subject(tensor) if tensor.requires_grad else None
        if subject is not None and not subject.is_leaf:
            holder.attached += weight
            # The rows of one batch share its graph, as they do its storage.
            shared = tensor._base is not None and self.storages.of(tensor)
            if not shared or fresh or shared[0].holder is not holder:
                graphs = fresh[0].weight if shared and fresh else weight
                self.attached.setdefault(holder, []).append((subject, graphs))
            for storage in fresh:
                storage.category = "activation"
        elif subject is None and _is_one_number(tensor):
            holder.number_bytes += _TENSOR_HEADER * weight
        if subject is not None:
            if subject.is_leaf or subject.retains_grad:
                attributes["grad"] = gradient(subject)
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                attributes[name] = getattr(tensor, name, None)
        self._follow(holder, named(attributes), weight)

    def _visit_array(self, holder: Holder, array: Any, weight: float, limit: int) -> None:
        plain = self._array.view(array, self._array) if type(array) is not self._array else array
        holder.python_bytes += _ARRAY_HEADER * weight
        holder.number_bytes += _ARRAY_HEADER * weight if plain.size == 1 else 0
        base = self.storages.claim_array(array, holder, weight)
        if issubclass(type(base), self.tensor):
            self._visit_tensor(holder, base, weight, seen=plain.nbytes)
        elif base is not None:
            self._follow(holder, [Edge(".base", (base,))], weight)
        if plain.dtype.kind == "O" and plain.size:
            reach = plain.size
            if filled := fill(plain.flat.__getitem__, plain.size):
                holder.note_items(filled.used, plain.size, weight)
                reach = filled.reach
            items = [plain.flat[index] for index in spread(reach, limit)]
            self._follow(holder, [Edge("[*]", items, reach / len(items))], weight)


def _prepare_optimizer(holder: Holder, groups: Any) -> None:
    state = holder.child(".state")
    holder.child(".param_groups", _OPTIMIZER_COST).exact = state.exact = True
    state.bound = sum(len(group["params"]) for group in groups) or None
    state.child(".keys()[*]", _OPTIMIZER_COST + 3)
    if groups and type(history := groups[0].get("history_size")) is int:  # LBFGS
        for name in ("old_dirs", "old_stps", "ro"):
            state.child("[*]").child(f"[{name!r}]").bound = history


def _thinned(entries: list[Entry], most: int) -> list[Entry]:
    """Some that stand for as many as all did."""
    picked = [entries[index] for index in spread(len(entries), most)]
    scale = sum(weight for _, weight in entries) / sum(weight for _, weight in picked)
    return [(value, weight * scale) for value, weight in picked]


def _is_crowded(holder: Holder) -> bool:
    """Items with thousands of parts each, such as figures, would use up the time for all else.

    An item's fields and their members are spared: those of a transition or a batch vary in size.
    """
    if holder.root.below <= _PER_ROOT:
        return False
    item: Holder | None = holder
    for _ in range(3):
        item = item and item.parent
    return item is not None and item.visited > 1


def _is_inert(value: Any) -> bool:
    """Most functions hold nothing that could grow, and a program has thousands."""
    if type(value) is not FunctionType or value.__kwdefaults__:
        return False
    if value.__closure__ and value.__code__.co_freevars != ("__class__",):
        return False
    return all(
        item is None or id(type(item)) in _NUMBERS or type(item) is str for item in value.__defaults__ or ()
    )


def _is_one_number(tensor: Any) -> bool:
    shape = shape_of(tensor)
    return shape is not None and all(size == 1 for size in shape)


def gradient(tensor: Any) -> Any:
    """`p.grad = None` frees the gradient without the GIL, while `.grad` still leads to it."""
    return None if is_being_set("grad") else tensor.grad


def graph_subject(tensor: Any) -> Any:
    """The tensor to ask for the graph. Asking a view whose base has changed builds a node, or raises."""
    base = tensor._base
    return base if base is not None and (tensor._version or tensor.is_leaf) else tensor
