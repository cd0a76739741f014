"""Which deep samples show a run's trend. Those taken inside a step would add a sawtooth that hides it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def trend_samples(between_steps: Mask, at_exit: Mask, sizes: NDArray[Any]) -> Mask:
    """Select the samples between steps, and the one at exit unless the program had freed its memory by then.

    A run that has few of them, or none, is drawn through all that it has.
    """
    on_trend: Mask = between_steps | (at_exit & (sizes >= sizes[between_steps][-1:].sum()))
    return on_trend if on_trend.sum() > 1 else np.ones(len(on_trend), bool)
