"""What each class of autograd node is called, how large it is, and where it keeps its saved tensors."""

from __future__ import annotations

import ctypes
import re
import struct
import sys
from typing import Any, NamedTuple

from ...runtime.classes import members_of
from ...runtime.raw_memory import WORD, RawMemory, address_of
from .torch_layout import TorchLayout, wrapped_address

_LONGEST_NODE = 512
"""In words."""
_ITEMS_APART = 32
"""A multiple of this is 0 in its low byte, so the flag that says that a list was released reads as false."""
_OTHER_FIELDS = 64
"""The typical bytes of a node's sizes and scalars."""
_NAME_PART = re.compile(r"\d+")


class NodeClass(NamedTuple):
    """heap_graphs.c reads its fields by their places."""

    name: str
    size: int
    saved: tuple[int, ...]
    """The offsets of its saved tensors."""
    saved_lists: tuple[int, ...]


class NodeClasses:
    def __init__(self) -> None:
        self.known: dict[int, NodeClass] = {}
        """By the address of their table of virtual functions."""

    def get(self, memory: RawMemory, layout: TorchLayout, table: int) -> NodeClass:
        if table not in self.known:
            self.known[table] = _describe(memory, layout, table)
        return self.known[table]

    def name_of(self, table: int) -> str:
        return self.known[table].name if table in self.known else "Node"


def _describe(memory: RawMemory, layout: TorchLayout, table: int) -> NodeClass:
    name = _plain_name(memory.class_name(table))
    kind = vars(sys.modules["torch"]._C._functions).get(name)
    accessors = members_of(kind).items() if kind is not None else ()
    saved: list[int] = []
    saved_lists: list[int] = []
    for attribute, accessor in accessors:
        if attribute.startswith("_raw_saved_"):
            offset, is_list = _place(memory, layout, kind, accessor)
            (saved_lists if is_list else saved).append(offset)
    # The field of an accumulator is the first after those that all nodes have.
    size = layout.accumulator_tensor + len(saved) * layout.saved_size + _OTHER_FIELDS
    return NodeClass(name, size, tuple(saved), tuple(saved_lists))


def _plain_name(encoded: str) -> str:
    """Return `AddBackward0` for `N5torch8autograd9generated12AddBackward0E`."""
    name, place = encoded, 0
    while match := _NAME_PART.search(encoded, place):
        place = match.end() + int(match[0])
        name = encoded[match.end() : place]
    return name


def _place(memory: RawMemory, layout: TorchLayout, kind: Any, accessor: Any) -> tuple[int, bool]:
    """Return the offset of the field that an accessor gives, and whether it is a list.

    An accessor only works out addresses within its node, so it is asked about a dummy, and no node of the
    program gets a wrapper.
    """
    node = bytearray(_LONGEST_NODE * WORD)
    found = _ask(kind, accessor, node)
    if type(found) is not tuple:
        return wrapped_address(memory, found) - address_of(node), False
    # Now any two neighbouring words are the ends of a list, and its first item tells which two were read.
    stride = _ITEMS_APART * layout.saved_size
    struct.pack_into(f"{_LONGEST_NODE}Q", node, 0, *range(stride, stride * (_LONGEST_NODE + 1), stride))
    first = wrapped_address(memory, _ask(kind, accessor, node)[0])
    return (first // stride - 1) * WORD, True


def _ask(kind: Any, accessor: Any, node: bytearray) -> Any:
    never_freed = 1 << 20
    header = [0, 0]  # where the collector would keep its links
    wrapper = bytearray(struct.pack("6Q", *header, never_freed, id(kind), address_of(node), 0))
    return accessor.__get__(_as_object(address_of(wrapper) + len(header) * WORD))


def _as_object(address: int) -> Any:
    return ctypes.py_object.from_buffer_copy(struct.pack("Q", address)).value
