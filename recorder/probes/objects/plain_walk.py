"""Dump the heap in Python, where the extension is missing. It is slower, and its sizes are rougher."""

from __future__ import annotations

import heapq
import io
import itertools
import sys
import types
from typing import Any

from ...runtime.classes import ids, module_of, size_of
from ...runtime.frames import OWN_FOLDER
from ...runtime.interruptions import reraise_if_interruption
from ...runtime.tensors import blocks_of, bytes_of, is_uncoalesced, shape_of
from ...runtime.unpatched import interpreter
from .dump import Author, Dump, Memory, Request, Row, Sharing, View
from .instances import container_class, gradient, is_instance, loaded_class
from .plain_edges import SAME, Edge, edges, length_and_bound
from .plain_graphs import Graphs
from .plain_paths import Path
from .plain_unreached import count_in_bulk, library_variables, unreached_roots
from .torch_layout import torch_layout

_NUMBERS = ids(int, float, complex, bool)
_TEXTS = ids(str, bytes, bytearray)
_ENDS = ids(
    types.ModuleType, types.CodeType, property, types.GetSetDescriptorType, types.MemberDescriptorType
)
_LARGE_TEXT, _SMALLEST_OF_A_LIBRARY = 1024, 16 << 10
_MOST_REFERENCES = 300_000
"""More would stop the program for many seconds."""
_LONG_CONTAINER, _LAST = 10_000, 1000
_OBJECT_HEADER, _TENSOR_HEADER, _ARRAY_HEADER = 16, 450, 160


def dump_in_python(request: Request, has_torch: bool) -> Dump:
    walk = _Walk(request, has_torch)
    try:
        for root in request.roots:
            walk.add_root(root.name, root.origin, root.value, root.cost)
        walk.run()
        walk.end_program()
        if request.is_whole:
            walk.add_libraries()
            for origin, kind, value in unreached_roots(request.own):
                if id(value) not in walk.seen:
                    walk.add_root("", origin, value, identity=kind)
                    walk.run()
        return walk.result()
    finally:
        walk.close()


class _Walk:
    def __init__(self, request: Request, has_torch: bool) -> None:
        self._request = request
        self.seen: dict[int, Path | None] = {id(value): None for value in (*request.passed_over, sys.modules)}
        self._kept: list[Any] = []  # So that no `id` in `seen` is used again.
        self._paths: list[Path] = []
        self._roots: dict[object, Path] = {}
        self._queue: list[tuple[int, int, Path, Any, bool]] = []
        self._unread, self._references_left = 0, _MOST_REFERENCES
        self._turns = itertools.count()
        self._views: list[View] = []
        self._modules: list[tuple[Any, int]] = []
        self._optimizers: list[tuple[Any, int]] = []
        self._tensor: Any = loaded_class("torch", "Tensor") if has_torch else None
        self._array, self._scalar = loaded_class("numpy", "ndarray"), loaded_class("numpy", "generic")
        self._has_graphs = not request.backward_runs()
        layout = torch_layout() if has_torch and self._has_graphs else None
        self._graphs = Graphs(layout, request, self._views) if layout else None

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()
        for path in self._paths:
            vars(path).clear()  # They form cycles, which must not wait for the collector.

    def add_root(self, name: str, origin: str, value: Any, cost: int = 0, identity: str = "") -> None:
        if value is not None and id(type(value)) not in _NUMBERS and not self._is_an_end(value):
            if (key := (name, origin, identity)) not in self._roots:
                self._roots[key] = Path(self._paths, None, name, origin, cost)
            self._enqueue(self._roots[key], value, is_named=True)

    def end_program(self) -> None:
        for path in self._paths:
            path.of_program = True

    def add_libraries(self) -> None:
        """Count what their variables hold in bulk, which is ten times faster than by name."""
        for name, value in library_variables(self._request.authors):
            if id(value) in self.seen:
                continue
            size, buffers = count_in_bulk(value, self.seen)
            if buffers or size >= _SMALLEST_OF_A_LIBRARY:
                path = Path(self._paths, None, name, "library", 0)
                path.count(value)
                path.python_bytes, path.items = size, (length_and_bound(value) or (-1, 0))[0]
                for buffer in buffers:
                    del self.seen[id(buffer)]
                    self._follow(path, Edge(SAME if buffer is value else "[*]", buffer))
                self.run()

    def _is_an_end(self, value: Any) -> bool:
        kind = type(value)
        if is_instance(value, type):
            return self._request.authors.get(module_of(value)) is not Author.USER
        if kind is types.FunctionType:
            return bool(value.__code__.co_filename.startswith(OWN_FOLDER))
        is_ours = self._request.authors.get(module_of(kind)) is Author.RECORDER
        return is_ours or id(kind) in _ENDS or is_instance(value, types.ModuleType)

    def _enqueue(self, path: Path, value: Any, is_named: bool) -> None:
        # The long containers come last, so that they cannot use up the references that may be followed.
        container = container_class(value)
        delay = _LAST if container and container.__len__(value) > _LONG_CONTAINER else 0
        heapq.heappush(self._queue, (path.cost + delay, next(self._turns), path, value, is_named))

    def run(self) -> None:
        while self._queue:
            _, _, path, value, is_named = heapq.heappop(self._queue)
            if id(value) in self.seen:
                if (owner := self.seen[id(value)]) and owner is not path and is_named:
                    owner.sharers[path] = owner.sharers.get(path, 0) + 1
                continue
            self.seen[id(value)] = path
            self._kept.append(value)
            if is_named:
                path.count(value)
            try:
                self._visit(path, value, is_named)
            except Exception as error:  # One odd or changing object must not cost the dump.
                reraise_if_interruption(error)
                self._unread += 1
        if self._graphs:
            self._graphs.walk()

    def _visit(self, path: Path, value: Any, is_named: bool) -> None:
        size, is_number = size_of(type(value)) + _OBJECT_HEADER, True
        if is_instance(value, self._tensor):
            found, size = self._visit_tensor(path, value), _TENSOR_HEADER
            is_number = bytes_of(value) == self._tensor.element_size(value) and not value.requires_grad
        elif is_instance(value, self._array):
            found, size = self._visit_array(path, value), _ARRAY_HEADER
            is_number = self._array.size.__get__(value) == 1
        elif id(type(value)) in _TEXTS or module_of(type(value)) in ("array", "_io"):
            found, is_number = [], False
            is_text_file = type(value) is io.StringIO and not value.closed  # It leaves its buffer out.
            size = value.tell() if is_text_file else interpreter.getsizeof(value)
        else:
            found = edges(value, self._references_left + 1)
            container = container_class(value)
            size = container.__sizeof__(value) + _OBJECT_HEADER if container else size + 8 * len(found)
        if is_named and (length := length_and_bound(value)):
            path.items, path.bound = max(path.items, 0) + length[0], path.bound + length[1]
        if is_instance(value, loaded_class("torch.nn", "Module")):
            self._modules.append((value, path.number))
        elif is_instance(value, loaded_class("torch.optim", "Optimizer")):
            self._optimizers.append((value, path.number))
        for edge in found[: self._references_left]:
            is_number &= self._follow(path, edge)
        self._unread += max(len(found) - self._references_left, 0)
        self._references_left = max(self._references_left - len(found), 0)
        path.python_bytes += size
        path.number_bytes += size if is_number else 0

    def _follow(self, path: Path, edge: Edge) -> bool:
        """Count a small value at once, or queue the target. Returns whether it is only a number."""
        target = edge.target
        if target is None:
            return True
        is_number = id(type(target)) in _NUMBERS or is_instance(target, self._scalar)
        if is_number or (id(type(target)) in _TEXTS and len(target) < _LARGE_TEXT):
            if id(target) in self.seen:
                return True
            self.seen[id(target)] = None
            size = interpreter.getsizeof(target)
            path.python_bytes += size
            path.number_bytes += size if is_number else 0
            return is_number
        if not self._is_an_end(target):
            child = None if edge.name == SAME else path.child(edge.name, edge.cost, type(target))
            self._enqueue(child or path, target, is_named=child is not None)
        return False

    def _visit_tensor(self, path: Path, tensor: Any, visible: int | None = None) -> list[Edge]:
        is_attached = bool(self._graphs and self._graphs.start_at(tensor, path))
        path.tensors += 1
        path.attached += is_attached
        path.is_sparse |= is_uncoalesced(tensor)
        for device, address, storage, part in blocks_of(tensor):
            size = storage.nbytes()
            seen = bytes_of(part) if visible is None else visible
            memory = Memory.TORCHS_OWN
            if self._graphs and device == "cpu":
                memory = self._graphs.memory_of(storage._cdata)
            view = View(
                row=path.number,
                device=device,
                address=address,
                size=size,
                visible=size if seen is None else min(seen, size),
                buffers=1,
                memory=memory,
                is_tensor=True,
                is_saved=False,
                is_attached=is_attached,
                dtype=str(part.dtype).removeprefix("torch."),
                shape=shape_of(part),
            )
            self._views.append(view)
        hooks = ("_backward_hooks", "_post_accumulate_grad_hooks")
        found = [Edge(f".{name}", getattr(self._tensor, name).__get__(tensor)) for name in hooks]
        found += [edge for edge in edges(tensor, most=0) if not edge.name.startswith(".<")]
        return [*found, Edge(".grad", None if self._request.backward_runs() else gradient(tensor))]

    def _visit_array(self, path: Path, array: Any) -> list[Edge]:
        base_of, bytes_in = self._array.base.__get__, self._array.nbytes.__get__
        owner = array
        while is_instance(base_of(owner), self._array):
            owner = base_of(owner)
        if is_instance(base := base_of(owner), self._tensor):
            return self._visit_tensor(path, base, visible=bytes_in(array))
        if base is not None:
            return [Edge(".base", base)]
        plain = self._array.view(owner, self._array)
        address = plain.__array_interface__["data"][0]
        self._views.append(
            View(
                path.number,
                "cpu",
                address,
                plain.nbytes,
                bytes_in(array),
                1,
                Memory.HEAP,
                False,
                False,
                False,
            )
        )
        return [Edge("[*]", item) for item in plain.flat] if plain.dtype.kind == "O" else []

    def result(self) -> Dump:
        rows: list[Row] = [path.row() for path in self._paths]
        sharings = [
            Sharing(path.number, other.number, count)
            for path in self._paths
            for other, count in path.sharers.items()
        ]
        graphs = self._graphs
        return Dump(
            rows,
            self._views,
            sharings,
            graphs.node_counts() if graphs else [],
            graphs.edge_counts() if graphs else [],
            graphs.fates if graphs else {},
            self._modules,
            self._optimizers,
            len(self.seen),
            self._has_graphs,
            self._unread + (graphs.unread if graphs else 0),
        )
