"""Live bytes summed along paths, for a flame graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

import numpy as np
import numpy.typing as npt

from memviewer.analysis.common.holder_tree import HolderNode
from memviewer.analysis.common.sums import sums_by
from memviewer.store.core.run import Run
from recorder.format import Frame


@dataclass(eq=False)
class Flame:
    label: str
    bytes: int = 0
    user: bool = True
    """The user's own code or name, as against a library's."""
    stack: tuple[Frame, ...] = ()
    """By stack: the frames from this one outwards."""
    holder: str | None = None
    children: dict[str, Flame] = field(default_factory=dict)

    def child(self, label: str, size: int, key: str | None = None) -> Flame:
        node = self.children.setdefault(key or label, Flame(label))
        node.bytes += size
        return node


def frame_label(frame: Frame) -> str:
    """As `train.py:22 update`. Frames of C++ have only a function."""
    if frame.line <= 0:
        return frame.function
    return f"{PureWindowsPath(frame.file).name}:{frame.line} {frame.function}".rstrip()


def by_stack(run: Run, stacks: npt.NDArray[np.integer], sizes: npt.NDArray[np.integer]) -> Flame:
    """Outermost frame first, without C++ where there is Python, or libraries that call the user's code."""
    root = Flame("All", int(sizes.sum()))
    for number, total in sums_by(stacks, sizes).items():
        stack = run.stack(number)
        stack = tuple(frame for frame in stack if frame.line > 0) or stack
        innermost = next((depth for depth, frame in enumerate(stack) if frame.user), len(stack))
        node = root
        if not stack:
            root.child("no stack recorded", total).user = False
        for depth in range(len(stack) - 1, -1, -1):
            frame = stack[depth]
            if frame.user or depth < innermost:
                node = node.child(frame_label(frame), total, repr(frame))
                node.user, node.stack = frame.user, stack[depth:]
    return root


def by_holder(run: Run, roots: Iterable[HolderNode], growth: bool = False) -> Flame:
    """Retained bytes, or with `growth` the bytes gained."""
    root = Flame("All")
    waiting = [(root, holder) for holder in roots]
    for parent, holder in waiting:
        size = (holder.growth or 0) if growth else holder.retained
        if size > 0:
            node = parent.child(holder.name, size, holder.path)
            node.holder, node.user = holder.path, run.text(holder.row["origin"]) != "library"
            waiting.extend((node, child) for child in holder.children)
    root.bytes = sum(node.bytes for node in root.children.values())
    return root
