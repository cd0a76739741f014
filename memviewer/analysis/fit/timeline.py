"""The level of rewritten steps from moment to moment, at any batch size."""

from __future__ import annotations

import numpy as np

from memviewer.analysis.fit.bias_sums import staging_bytes
from memviewer.analysis.fit.step import HIGH, LIKELY, LOW, PASSING, Floats, Steps, of_category
from memviewer.analysis.peak.traces import CPU
from memviewer.store.core.tables import Rows
from recorder.format.caching import ALIGNMENT
from recorder.storage.rows import taken


class Timeline:
    """Its events are the allocations and frees of `blocks`, in order."""

    def __init__(self, steps: Steps, blocks: Rows) -> None:
        start = steps.start or 0
        self.steps = steps
        self.blocks = taken(blocks, (blocks["died"] > start) & (blocks["bytes"][:, HIGH] > 0))
        born = np.maximum(self.blocks["born"], start)
        times = np.append(born, np.maximum(self.blocks["died"], born))
        order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        self.times: Floats = times[order]
        self.block_of, self.allocates = order % max(len(self.blocks), 1), order < len(self.blocks)
        self.passes = of_category(self.blocks, *PASSING)
        self._signs = np.where(self.allocates, 1.0, -1.0)
        self._bytes, self._power = (np.ascontiguousarray(self.blocks[name].T) for name in ("bytes", "power"))
        self._staging = np.flatnonzero(self.blocks["summed"][:, 0])

    def sizes(self, ratio: float, case: int = LIKELY) -> Floats:
        """Of each block, with a batch that is `ratio` times the recorded one."""
        # In a smaller batch it is the highest power that gives the lowest size.
        power = self._power[case if ratio >= 1 else HIGH + LOW - case]
        sizes: Floats = self._bytes[case] if ratio == 1 else self._bytes[case] * ratio**power
        if ratio != 1:
            rows, columns = self.blocks["summed"][self._staging].T.astype(float)
            sizes[self._staging] = staging_bytes(rows * ratio ** power[self._staging], columns, case)
        return sizes if self.steps.device == CPU else np.ceil(sizes / ALIGNMENT) * ALIGNMENT

    def levels(self, sizes: Floats) -> Floats:
        """After each event."""
        return np.cumsum(sizes[self.block_of] * self._signs)
