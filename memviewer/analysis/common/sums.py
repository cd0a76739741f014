"""Sizes added up by a key, or by the line that a stack is cited with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from memviewer.store.core.run import Run
from recorder.format import Frame, Stack


def sums_by(keys: npt.NDArray[Any], sizes: npt.NDArray[Any]) -> dict[int, Any]:
    """In the order of the keys."""
    distinct, which = np.unique(keys, return_inverse=True)
    sums = np.zeros(len(distinct), sizes.dtype)
    np.add.at(sums, which, sizes)
    return dict(zip(distinct.tolist(), sums.tolist(), strict=True))


def user_frame(stack: Stack) -> Frame | None:
    """The innermost of the user's frames, or else of all."""
    return next((frame for frame in stack if frame.user), stack[0] if stack else None)


def sums_by_line(
    run: Run, sizes: Iterable[tuple[int, int]], line_of: Callable[[Stack], Frame | None] = user_frame
) -> Counter[Frame]:
    """`sizes` are pairs of a stack's number and a size."""
    sums = Counter[Frame]()
    for stack, size in sizes:
        if frame := line_of(run.stack(stack)):
            sums[frame] += size
    return sums
