"""What a walker of the heap is asked, and what it answers. There is one in C and a slower one in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from .roots import Root


class Author(IntEnum):
    """Of a module. The rest are libraries."""

    USER = 1
    RECORDER = 2


class Memory(IntEnum):
    """Where a buffer in host memory lies."""

    TORCHS_OWN = 0
    HEAP = 1
    """Made by malloc for numpy or Python."""
    MAPPED = 2
    """Shared memory, a mapped file, or pinned memory."""


class Watch(NamedTuple):
    """An autograd node that a path held at an earlier dump."""

    node: int
    sequence: int
    later_from: int
    """Nodes from this sequence number on were made after that dump."""
    path_key: int


class Fate(NamedTuple):
    """What has become of a watched node."""

    is_built_upon: bool
    """A node that was made after that dump has it as an input."""
    feeds_loss: bool


class Request(NamedTuple):
    roots: list[Root]
    passed_over: list[Any]
    """Running frames and the namespaces of modules, whose variables are among the roots."""
    own: list[Any]
    """What the recorder's running calls hold."""
    authors: dict[str, Author]
    losses: list[Any]
    watches: list[Watch]
    """In the order of their nodes."""
    is_whole: bool
    """Whether to go on from the program's names to libraries, native code and garbage."""
    backward_runs: Callable[[], bool]
    """On another thread, where it frees saved tensors and gradients. Ask at the last moment."""


class Row(NamedTuple):
    """All objects that match one path. The totals are without the rows below, and without buffers."""

    parent: int
    """Rows are numbered from 1. A root has 0."""
    name: str
    """Empty for a root that goes by its first object."""
    origin: str
    of_program: bool
    """Whether it starts at one of the request's roots."""
    example: Any
    objects: int
    items: int
    """Negative unless they are containers."""
    bound: int
    python_bytes: int
    number_bytes: int
    node_bytes: int
    tensors: int
    attached: int
    nodes: int
    is_sparse: bool
    feeds_loss: bool
    newest_node: int
    newest_sequence: int
    key: int
    """The same for this path in every dump of the process."""


class View(NamedTuple):
    """A tensor or an array that looks at a buffer."""

    row: int
    device: str
    address: int
    size: int
    """Of the whole buffer."""
    visible: int
    buffers: int
    """More than 1 for small buffers that are taken together. `address` is then that of the oldest."""
    memory: Memory
    is_tensor: bool
    is_saved: bool
    is_attached: bool
    dtype: str = ""
    shape: tuple[int, ...] | None = None


class Sharing(NamedTuple):
    """A second path to some of the objects of a row."""

    row: int
    other: int
    objects: int


class NodeCount(NamedTuple):
    row: int
    type: str
    nodes: int
    saved_bytes: int
    depth: int


class EdgeCount(NamedTuple):
    row: int
    source: str
    target: str
    edges: int


class Dump(NamedTuple):
    rows: list[Row]
    views: Iterable[View]
    """In the order of the walk."""
    sharings: Sequence[Sharing]
    node_counts: Sequence[NodeCount]
    edge_counts: Sequence[EdgeCount]
    fates: Mapping[Watch, Fate]
    modules: Sequence[tuple[Any, int]]
    """torch's, with their rows."""
    optimizers: Sequence[tuple[Any, int]]
    objects: int
    has_graphs: bool
    """False if they were left out, with the gradients, because another thread was in backward."""
    unread: int = 0
    """References that the walker in Python has not followed."""


class Abandoned(Exception):
    """A dump could not be finished. The message says why."""
