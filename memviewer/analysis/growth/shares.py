"""The size of a finding over time, in the parts that it is the sum of."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from memviewer.analysis.common.finding import Share
from memviewer.analysis.growth.detect import Floats
from memviewer.analysis.growth.history import History, Track
from memviewer.analysis.growth.holders import Growth
from memviewer.analysis.growth.pools import MemoryPool

CONTENTS = ("tensor_bytes", "python_bytes", "saved_bytes", "node_bytes")
"""The columns of `holders` that sum to `retained_bytes`. Those that may be estimated too high come last."""


def unheld(history: History, x: Floats, sizes: Floats) -> Share:
    return Share(None, history.has_own_steps, history.steps_or_times(x), sizes)


def with_counter(share: Share, pool: MemoryPool) -> Share:
    gain = pool.y - np.interp(pool.trend.since, pool.x, pool.y)
    later = pool.x >= pool.trend.since
    return share._replace(counter=(pool.history.steps_or_times(pool.x[later]), gain[later]))


def held(track: Track, without: Sequence[Track] = ()) -> Share:
    def series(column: str) -> Floats:
        return track[column] - sum(inner.at(track.x, column) for inner in without)

    return unheld(track.history, track.x, series("retained_bytes"))._replace(
        holder=track.path,
        contents=tuple(map(series, CONTENTS)),
        without=tuple(inner.path for inner in without),
    )


def of_growths(growths: Sequence[Growth]) -> tuple[Share, ...]:
    """A share for each holder, and one for what the counters add to them or take away."""
    shares = [held(growth.track, growth.inner) for growth in growths]
    if corrected := [growth for growth in growths if growth.correction]:
        x = np.unique(np.concatenate([growth.track.x for growth in corrected]))
        sizes = sum((g.correction * (x.clip(g.since, g.track.x[-1]) - g.since) for g in corrected), 0 * x)
        shares.append(unheld(corrected[0].history, x, sizes))
    return tuple(shares)
