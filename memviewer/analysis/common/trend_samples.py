"""Which deep samples show a run's trend. Those taken inside a step would add a sawtooth that hides it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def calm_samples(between_steps: Mask, at_exit: Mask, sizes: NDArray[Any]) -> Mask:
    """Those between steps, and the one at exit unless the program had let go of its memory by then.

    A run that has few of them, or none, is drawn through all that it has.
    """
    calm: Mask = between_steps | (at_exit & (sizes >= sizes[between_steps][-1:].sum()))
    return calm if calm.sum() > 1 else np.ones(len(calm), bool)
