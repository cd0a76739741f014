"""Round values to label an axis with."""

from __future__ import annotations

import math

from memviewer.common.units import BYTE_UNITS, byte_power, tick_spacing
from memviewer.gui.model.text import clock, quantity

_CLOCK_STEPS = (15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 604800)


def ticks(low: float, high: float, most: float, unit: str) -> list[tuple[float, str]]:
    """At most about `most` values with their labels. `unit` is an axis, or a unit of `quantity`."""
    if not (high > low and math.isfinite(high - low)):
        return []
    least = (high - low) / max(most, 1)
    power = byte_power(max(abs(high), abs(low))) if unit == "bytes" else 0
    scale = 1024**power
    step = tick_spacing(least, scale)
    if unit == "time" and 10 < least <= _CLOCK_STEPS[-1]:
        step = next(step for step in _CLOCK_STEPS if step >= least)
    elif unit in ("step", "event", "count", "bytes"):
        step = max(step, 1)
    values = [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
    if unit == "bytes":
        digits = max(math.ceil(-math.log10(step / scale) - 1e-9), 0)
        return [(v, f"{v / scale:.{digits}f} {BYTE_UNITS[power]}" if v else "0") for v in values]
    if unit == "time":
        return [(value, clock(value, step)) for value in values]
    return [(value, quantity(value, "count" if unit in ("step", "event") else unit)) for value in values]
