"""Where this build of torch keeps the fields of its tensors, storages and autograd nodes.

A dump reads them in place. Asking torch would call operators, and would give each node a Python wrapper;
a chain of wrapped nodes is freed recursively, which overflows the stack. The places differ between versions,
so they are found once, by looking for known values in a few small tensors. Those are made with no
kernel: the first one that runs makes torch read ATEN_CPU_CAPABILITY, which the program may not yet have set.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

from ...runtime.interruptions import reraise_if_interruption
from ...runtime.isolation import undisturbed
from ...runtime.raw_memory import WORD, RawMemory
from ...runtime.tensors import without_observers

_LONGEST_OBJECT = 96
"""Words that are searched for a field."""
_MOST_SEARCHES = 5
_SHAPE, _STORAGE_BYTES = (3, 5, 7), 444
_TAG_BITS = 3
"""An older torch keeps a flag in the low bits of its pointer to a Python object."""


class TorchLayout(NamedTuple):
    """Offsets in bytes, unless they say otherwise. `TorchLayout` in heap.h has the same fields."""

    tensor_impl: int
    tensor_hooks: int
    tensor_later_hooks: int
    untyped_storage_impl: int

    impl_class: int
    """The table of virtual functions of a plain `TensorImpl`."""
    impl_storage: int
    impl_autograd: int
    impl_object: int
    impl_rank: int
    impl_elements: int
    impl_dtype: int
    impl_size: int
    """Where the fields of its subclasses begin."""

    storage_data: int
    storage_deleter: int
    storage_context: int
    storage_device: int
    storage_bytes: int
    borrowing_deleter: int
    """The deleter of a storage on another object's memory."""
    context_lender: int

    autograd_node: int
    autograd_grad: int
    autograd_base: int
    view_class: int

    node_sequence: int
    node_edges: int
    edge_size: int
    node_hooks: int
    hook_class: int
    accumulator_class: int
    accumulator_tensor: int
    slices_class: int
    slices_node: int
    custom_class: int
    custom_context: int
    context_saved: int

    saved_hooks: int
    saved_hooks_class: int
    saved_size: int


class UnknownLayout(Exception):
    """A field is not where any known torch has it."""


@cache
def torch_layout() -> TorchLayout | None:
    """Return the layout of the torch that is loaded, or None if it is not understood."""
    found: list[TorchLayout] = []
    try:
        undisturbed(without_observers, lambda: found.append(_measure(sys.modules["torch"])))
    except Exception as error:
        reraise_if_interruption(error)
        return None
    return found[0]


def wrapped_address(memory: RawMemory, wrapper: object) -> int:
    """Return the address of the C++ object behind a node's or a saved tensor's Python object."""
    return memory.word(id(wrapper) + object.__basicsize__)


def _measure(torch: Any) -> TorchLayout:
    # Hooks of our own keep the program's, as of checkpointing, from seeing what these nodes save.
    packing = torch.autograd.graph.saved_tensors_hooks(lambda tensor: [], lambda packed: None)
    with closing(RawMemory()) as memory, torch.inference_mode(False), torch.enable_grad(), packing:
        # Unused bytes may hold a stale copy of a value. They will not for two sets of tensors that both live.
        searches = [_Search(torch, memory)]
        while len(searches) < _MOST_SEARCHES:
            searches.append(_Search(torch, memory))
            if searches[-1].fields == searches[-2].fields:
                return TorchLayout(**searches[-1].fields)
    raise UnknownLayout


class _Search:
    def __init__(self, torch: Any, memory: RawMemory) -> None:
        self._torch, self._memory = torch, memory
        self.fields: dict[str, int] = {}
        self._kept: list[Any] = []
        self._find_in_storages()
        self._find_in_tensors()
        self._find_in_views()
        self._find_in_custom_nodes()
        self._find_in_saved_tensors()

    def _first(self, address: int, matches: Callable[[int], bool], start: int = 0) -> int:
        """Return the offset of the first word of an object that matches."""
        for place, word in enumerate(self._memory.words(address + start, _LONGEST_OBJECT)):
            if matches(word):
                return start + place * WORD
        raise UnknownLayout

    def _offset(self, address: int, value: int, start: int = 0) -> int:
        return self._first(address, lambda word: word == value, start)

    def _object_offset(self, address: int, target: object) -> int:
        return self._first(address, lambda word: word & ~_TAG_BITS == id(target))

    def _leaf(self) -> Any:
        return self._torch.empty(2, dtype=self._torch.float32, device="cpu", requires_grad=True)

    def _node(self, tensor: Any) -> int:
        return self._memory.word(self._autograd(tensor) + self.fields["autograd_node"])

    def _autograd(self, tensor: Any) -> int:
        return self._memory.word(tensor._cdata + self.fields["impl_autograd"])

    def _find_in_storages(self) -> None:
        torch, memory, fields = self._torch, self._memory, self.fields
        storage = torch.UntypedStorage(_STORAGE_BYTES, device="cpu")
        impl, data = storage._cdata, storage.data_ptr()
        fields["untyped_storage_impl"] = self._offset(id(storage), impl)
        fields["storage_bytes"] = self._offset(impl, _STORAGE_BYTES)
        fields["storage_data"] = self._offset(impl, data)
        fields["storage_context"] = self._offset(impl, data, start=fields["storage_data"] + WORD)
        # The deleter is the other of the two words after the data, and the device follows them.
        pair = fields["storage_data"] + WORD, fields["storage_data"] + 2 * WORD
        fields["storage_deleter"] = sum(pair) - fields["storage_context"]
        fields["storage_device"] = pair[1] + WORD
        _require(fields["storage_context"] in pair)
        _require(memory.read(impl + fields["storage_device"], 2) == b"\x00\xff")

        lender = bytearray(8)
        borrowing = torch.frombuffer(lender, dtype=torch.uint8).untyped_storage()
        context = memory.word(borrowing._cdata + fields["storage_context"])
        fields["borrowing_deleter"] = memory.word(borrowing._cdata + fields["storage_deleter"])
        fields["context_lender"] = self._offset(context, id(lender))
        self._kept += [storage, borrowing]

    def _find_in_tensors(self) -> None:
        torch, memory, fields = self._torch, self._memory, self.fields
        tensor = torch.empty(_SHAPE, dtype=torch.int16, device="cpu")
        impl = tensor._cdata
        fields["tensor_impl"] = self._offset(id(tensor), impl)
        fields["impl_class"] = memory.word(impl)
        fields["impl_storage"] = self._offset(impl, tensor.untyped_storage()._cdata)
        fields["impl_object"] = self._object_offset(impl, tensor)
        fields["impl_rank"] = self._offset(impl, len(_SHAPE), start=fields["impl_object"])
        _require(memory.words(impl + fields["impl_rank"] + WORD, len(_SHAPE)) == _SHAPE)
        fields["impl_elements"] = self._offset(impl, tensor.numel(), start=fields["impl_rank"] + 11 * WORD)
        fields["impl_dtype"] = fields["impl_elements"] + WORD
        _require(memory.read(impl + fields["impl_dtype"], 1)[0] == number_of(memory, torch.int16))

        sparse = torch.empty(1, dtype=torch.float32, device="cpu", layout=torch.sparse_coo)
        indices = self._first(
            sparse._cdata, lambda word: memory.word(word) == fields["impl_class"], fields["impl_dtype"]
        )
        fields["impl_size"] = indices - 2 * WORD  # after its two counts of dimensions
        _require(memory.word(memory.word(sparse._cdata + indices + WORD)) == fields["impl_class"])

        leaf, hooks, later_hooks = self._leaf(), OrderedDict[int, Any](), OrderedDict[int, Any]()
        leaf._backward_hooks, leaf._post_accumulate_grad_hooks = hooks, later_hooks
        fields["tensor_hooks"] = self._offset(id(leaf), id(hooks))
        fields["tensor_later_hooks"] = self._offset(id(leaf), id(later_hooks))
        self._kept += [tensor, sparse, leaf]

    def _find_in_views(self) -> None:
        memory, fields = self._memory, self.fields
        leaf = self._leaf()
        views = [leaf.view(2) for _ in range(3)]
        view, node = views[0], wrapped_address(memory, views[0].grad_fn)
        fields["impl_autograd"] = self._first(
            view._cdata,
            lambda word: node in memory.words(word, _LONGEST_OBJECT // 8),
            start=fields["impl_storage"] + WORD,
        )
        fields["autograd_node"] = self._offset(self._autograd(view), node)
        fields["view_class"] = memory.word(self._autograd(view))
        fields["autograd_base"] = self._offset(self._autograd(view), leaf._cdata)
        leaf.grad = gradient = leaf.detach()
        fields["autograd_grad"] = self._offset(self._autograd(leaf), gradient._cdata)

        numbered = [(self._node(one), one.grad_fn._sequence_nr()) for one in views]
        fields["node_sequence"] = _first_place(
            lambda offset: all(memory.word(address + offset) == number for address, number in numbered)
        )
        view._backward_hooks = hooks = OrderedDict[int, Any]()
        view.grad_fn._register_hook_dict(view)
        fields["node_hooks"] = self._first(
            node, lambda word: memory.word(memory.word(word) + WORD) == id(hooks)
        )
        fields["hook_class"] = memory.word(memory.word(memory.word(node + fields["node_hooks"])))
        self._kept += views

    def _find_in_custom_nodes(self) -> None:
        memory, fields = self._memory, self.fields
        leaf = self._leaf()
        first, second = _joined(leaf, leaf), _joined(leaf, leaf)
        both = _joined(first, second)
        node = self._node(both)
        fields["custom_class"] = memory.word(node)
        fields["custom_context"] = self._object_offset(node, both.grad_fn)
        fields["node_edges"] = self._first(node, lambda word: memory.word(word) == self._node(first))
        begin, end = memory.words(node + fields["node_edges"], 2)
        fields["edge_size"] = (end - begin) // 2
        _require(memory.word(begin + fields["edge_size"]) == self._node(second))

        accumulator = memory.word(memory.word(self._node(first) + fields["node_edges"]))
        fields["accumulator_class"] = memory.word(accumulator)
        fields["accumulator_tensor"] = self._offset(accumulator, leaf._cdata, start=fields["node_edges"])

        # A change in place of a view gives its base a node that wraps the change's own.
        part = _joined(both.view(2), leaf, in_place=True)
        slices = self._node(both)
        fields["slices_class"] = memory.word(slices)
        fields["slices_node"] = self._first(
            slices,
            lambda word: memory.word(word) == fields["custom_class"],
            start=fields["accumulator_tensor"],
        )
        self._kept += [both, part]

    def _find_in_saved_tensors(self) -> None:
        memory, fields = self._memory, self.fields
        leaf = self._leaf()
        output = _joined(leaf, leaf)
        context = output.grad_fn
        first, second = (wrapped_address(memory, saved) for saved in context._raw_saved_tensors)
        fields["context_saved"] = self._offset(id(context), first)
        fields["saved_size"] = second - first
        fields["saved_hooks"] = self._first(
            first, lambda word: "PySavedVariableHooks" in memory.class_name(memory.word(word))
        )
        hooks = memory.word(first + fields["saved_hooks"])
        fields["saved_hooks_class"] = memory.word(hooks)
        _require(fields["saved_hooks"] < fields["saved_size"])
        _require(memory.word(memory.word(hooks + 3 * WORD) + WORD) == id(list))  # what our hook packed
        self._kept.append(output)


def number_of(memory: RawMemory, dtype_or_device: object) -> int:
    """Return the number by which torch's C++ knows a dtype or a type of device."""
    return memory.read(id(dtype_or_device) + object.__basicsize__, 1)[0]


def _joined(first: Any, second: Any, in_place: bool = False) -> Any:
    """Return a tensor whose node has both as its inputs and, unless it is in place, has saved both."""
    # The C class's `apply`, since the one in Python looks for transforms.
    plain: Any = super(sys.modules["torch"].autograd.Function, _custom_function(in_place))
    return plain.apply(first, second)


@cache
def _custom_function(in_place: bool) -> Any:
    def forward(context: Any, first: Any, second: Any) -> Any:
        if in_place:
            context.mark_dirty(first)
            return first
        context.save_for_backward(first, second)
        return first.new_empty(first.shape)

    function = sys.modules["torch"].autograd.Function
    return type(function)("MemviewerLayoutTest", (function,), {"forward": staticmethod(forward)})


def _first_place(matches: Callable[[int], bool]) -> int:
    for offset in range(0, _LONGEST_OBJECT * WORD, WORD):
        if matches(offset):
            return offset
    raise UnknownLayout


def _require(holds: bool) -> None:
    if not holds:
        raise UnknownLayout
