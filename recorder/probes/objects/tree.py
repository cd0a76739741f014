"""The tree of reference paths that a search fills."""

from __future__ import annotations

from typing import Any

from ...format import Stack

SIZES = ("tensor_bytes", "saved_bytes", "node_bytes", "python_bytes")
TOTALS = (*SIZES, "pinned_bytes", "number_bytes", "tensors", "attached", "nodes")


class Holder:
    """All objects that match one path. Counts are floats, since a part may stand for the whole.

    Defaults are class attributes: a search makes thousands of these, and most stay nearly empty.
    """

    objects = items = 0.0
    tensor_bytes = saved_bytes = node_bytes = python_bytes = pinned_bytes = number_bytes = 0.0
    tensors = attached = nodes = 0.0
    container = estimated = chained = sparse = bound_guessed = False
    feeds_loss: bool | None = None
    bound: int | None = None
    oldest_step: int | None = None
    kind: type | None = None
    example: Any = None
    visited = 0
    """Objects that were really looked at."""
    below = 0
    """For a root: those looked at below it, beyond the first of each path."""
    also: dict[Holder, int] | None = None
    """Other paths to its objects, and how many each reaches."""
    devices: dict[str, float] | None = None
    sites: dict[Stack, float] | None = None

    def __init__(self, parent: Holder | None, name: str, origin: str, cost: float) -> None:
        self.parent, self.name, self.origin, self.cost = parent, name, origin, cost
        self.path: str = name if parent is None else parent.path + name
        self.root: Holder = self if parent is None else parent.root
        self.children: dict[str, Holder] = {}
        self.exact: bool = parent is not None and parent.exact
        """Whether all of its objects must be looked at, however many."""

    @property
    def retained(self) -> float:
        return self.tensor_bytes + self.saved_bytes + self.node_bytes + self.python_bytes

    def child(self, name: str, cost: float = 1.0) -> Holder:
        if (child := self.children.get(name)) is None:
            child = self.children[name] = Holder(self, name, self.origin, self.cost + cost)
        return child

    def is_within(self, other: Holder) -> bool:
        holder: Holder | None = self
        while holder is not None and holder is not other:
            holder = holder.parent
        return holder is other

    def note_items(self, items: int, bound: int | None, weight: float) -> None:
        self.container = True
        self.items += items * weight
        if bound:
            self.bound = (self.bound or 0) + round(bound * weight)

    def note_other_path(self, other: Holder) -> None:
        if other is not self:
            self.also = self.also or {}
            self.also[other] = self.also.get(other, 0) + 1

    def note_block(self, device: str, size: float, stack: Stack, step: int | None) -> None:
        self.devices = self.devices or {}
        self.devices[device] = self.devices.get(device, 0.0) + size
        if stack:
            self.sites = self.sites or {}
            self.sites[stack] = self.sites.get(stack, 0.0) + size
        self._note_age(step)

    def _note_age(self, step: int | None) -> None:
        if step is not None and (self.oldest_step is None or step < self.oldest_step):
            self.oldest_step = step

    def absorb(self, child: Holder) -> None:
        """Add the totals of a row below."""
        own = vars(child)
        for name in TOTALS:
            if name in own:
                setattr(self, name, getattr(self, name) + own[name])
        if child.devices:
            self.devices = self.devices or {}
            for device, size in child.devices.items():
                self.devices[device] = self.devices.get(device, 0.0) + size
        self._note_age(child.oldest_step)
        self.estimated |= child.estimated
        self.chained |= child.chained
        if child.feeds_loss is not None:
            self.feeds_loss = child.feeds_loss or bool(self.feeds_loss)


def descend(roots: list[Holder]) -> list[Holder]:
    """Parents before their children."""
    holders = list(roots)
    for holder in holders:
        holders.extend(holder.children.values())
    return holders


def dismantle(holders: list[Holder]) -> None:
    """The tree has cycles and refers to the program's objects, so it must not wait for the collector."""
    for holder in holders:
        vars(holder).clear()
