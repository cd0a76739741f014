"""Copy the newest part of the autograd graph into plain objects, without endangering the program.

A node that Python has touched keeps a wrapper, and a chain of wrapped nodes is freed recursively: a few
thousand overflow a small stack, whenever and in however many visits they were touched. So every touched node
gets a mark, and the marks that are still alive bound the number of wrapped nodes along any chain.
"""

from __future__ import annotations

import heapq
import sys
from collections.abc import Callable
from typing import Any

from ...runtime.classes import has_member, ids, member_names, name_of
from ...runtime.interruptions import reraise_if_interruption
from ...runtime.unpatched import interpreter, time

_KEY = "memviewer"
_SEQUENCES = ids(list, tuple)
_MOST_WRAPPED = 1200
"""Along one chain. A 512 KiB stack overflows at about 2,000 to 5,000."""
_RESERVE = 300
"""On top of that, for the nodes that tensors point to."""


class Mark:
    """Shared by the nodes that one walk touched first, so that its reference count is their number."""

    height = 0
    """No chain that starts at one of those nodes has more wrapped nodes."""


class Marks:
    def __init__(self) -> None:
        self._marks: list[Mark] = []

    def new(self) -> Mark:
        self._marks.append(Mark())
        return self._marks[-1]

    def height(self) -> int:
        counts = [interpreter.getrefcount(mark) - 3 for mark in self._marks]
        self._marks = [mark for mark, count in zip(self._marks, counts, strict=True) if count > 0]
        return min(max((mark.height for mark in self._marks), default=0), sum(counts))


def _shared_marks() -> Marks:
    """The wrappers outlive a recorder and are inherited by forks, so their count belongs to the process."""
    marks: Marks = vars(sys).setdefault("_memviewer_marks", Marks())
    return marks


class Node:
    expanded = False
    depth = fresh_depth = 0
    tensors: tuple[Any, ...] = ()
    """What it saved for backward."""

    def __init__(self, real: Any, mark: Mark) -> None:
        self.real = real
        self.type: str = name_of(type(real))
        self.leaf = self.type == "AccumulateGrad"
        self.inputs: list[Node] = []
        self.sequence: int = 0 if self.leaf else real._sequence_nr()
        self.notes: dict[str, Any] = {} if self.leaf else real.metadata
        self.fresh = not self.leaf and _KEY not in self.notes
        if self.fresh:
            self.notes[_KEY] = mark


class Walk:
    """Nodes are taken newest first, so that what is copied has no holes."""

    def __init__(
        self, deadline: float, most_nodes: int, unpack: bool, backward_runs: Callable[[], bool]
    ) -> None:
        marks = _shared_marks()
        self.nodes: dict[int, Node] = {}
        self.complete = True
        self._before = marks.height()
        self._mark = marks.new()
        self._deadline, self._most_nodes = deadline, most_nodes
        # Half of what is left, so that later walks get some too.
        self._allowance = max(_MOST_WRAPPED - self._before, 0) // 2
        self.root_allowance = max(
            self._allowance // 2, min((_MOST_WRAPPED + _RESERVE - self._before) // 8, 24)
        )
        self._queue: list[tuple[int, int, Node]] = []
        self._waiting = 0
        """Fresh nodes in the queue. Any of them may lie on the deepest chain."""
        self._deepest = self._slack = 0
        self._unpack, self._backward_runs = unpack, backward_runs
        self._saved_names: dict[int, list[str]] = {}
        self._tensor = sys.modules["torch"].Tensor

    def start_at(self, tensor: Any) -> Node | None:
        if self.root_allowance <= 0:
            return None
        real = tensor.grad_fn
        if real is None:
            return None
        node = self._node(real)
        self.root_allowance -= node.fresh
        return node

    def _node(self, real: Any) -> Node:
        if (node := self.nodes.get(id(real))) is None:
            node = self.nodes[id(real)] = Node(real, self._mark)
            self._waiting += node.fresh
            self._mark.height = self._before + self._deepest + self._slack + self._waiting
            if node.leaf:
                node.expanded, node.tensors = True, (real.variable,)
            else:
                heapq.heappush(self._queue, (-node.sequence, len(self.nodes), node))
        return node

    def peek(self, node: Node) -> list[Node]:
        """A node's inputs, ahead of its turn, where they are few."""
        functions = node.real.next_functions if self.root_allowance > 0 and not node.inputs else ()
        if functions:
            self._link(node, functions)
            self.root_allowance -= sum(source.fresh for source in node.inputs)
        return node.inputs

    def _link(self, node: Node, functions: Any) -> None:
        node.inputs = [self._node(real) for real, _ in functions if real is not None]

    def run(self) -> None:
        while self._queue:
            spent = self._deepest + self._slack + self._waiting
            if (
                spent >= self._allowance
                or len(self.nodes) > self._most_nodes
                or time.thread_time() > self._deadline
            ):
                self.complete = False
                self._mark.height = self._before + spent
                return
            self._expand(heapq.heappop(self._queue)[2])
        # Every chain was followed to its end, so the longest is known.
        self._mark.height = max((node.depth for node in self.nodes.values()), default=0) + self._slack

    def _expand(self, node: Node) -> None:
        node.expanded = True
        node.depth += 1
        node.fresh_depth += node.fresh
        self._waiting -= node.fresh
        self._deepest = max(self._deepest, node.fresh_depth)
        if not node.inputs:
            self._link(node, node.real.next_functions)
        for source in node.inputs:
            if not source.expanded:
                source.depth = max(source.depth, node.depth)
                source.fresh_depth = max(source.fresh_depth, node.fresh_depth)
            elif not source.leaf:
                # Each thread numbers its own nodes, so this one came out of order.
                self._slack += max(node.depth + 1 - source.depth, 0)
                source.depth = max(source.depth, node.depth + 1)
        node.tensors = self._saved(node.real)

    def _saved(self, real: Any) -> tuple[Any, ...]:
        """Raw access runs no unpack hook and no checkpoint's recomputation. An older torch has none."""
        kind = type(real)
        if id(kind) not in self._saved_names:
            names = sorted(name for name in member_names(kind) if name.startswith("_raw_saved_"))
            if self._unpack:
                custom = has_member(kind, "saved_tensors")
                names = ["saved_tensors"] if custom else [name.removeprefix("_raw") for name in names]
            self._saved_names[id(kind)] = names
        found: list[Any] = []
        for name in self._saved_names[id(kind)]:
            # Another thread's backward does not wait for us, and may start whenever we lose the GIL.
            if self._backward_runs():
                self.complete = False
                break
            try:
                saved = getattr(real, name)
            except RuntimeError as error:
                reraise_if_interruption(error)
                continue  # A custom function's, after backward.
            items = saved if type(saved) is tuple else (saved,)
            found += items if self._unpack else [getattr(item, "data", None) for item in items]
        # A custom function's `ctx` attributes outlive backward.
        found += getattr(real, "__dict__", {}).values()
        flat = [item for value in found for item in (value if id(type(value)) in _SEQUENCES else (value,))]
        return tuple(item for item in flat if issubclass(type(item), self._tensor))

    def release(self) -> None:
        """Let go one node at a time: freeing the copy of a chain at once would recurse."""
        for node in self.nodes.values():
            node.inputs = []
        self.nodes, self._queue = {}, []
