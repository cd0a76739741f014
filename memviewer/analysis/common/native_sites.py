"""The lines behind native growth, in a run that was recorded with `--native`."""

from __future__ import annotations

from collections import Counter

import numpy as np

from memviewer.analysis.common.finding import Site
from memviewer.analysis.common.sums import sums_by_line
from memviewer.store.core.run import Run
from recorder.format import Frame

_MOST_SITES = 3
_LEAST_BYTES = 32 << 10
_LEAST_PART = 0.1
"""Of the largest line's bytes."""


def native_sites(run: Run, process: int) -> tuple[Site, ...]:
    """Largest first. Empty without `--native`, or where memray saw nothing pile up."""
    rows = run.table("native_sites", process)
    if (rows["since_step"] > 0).any():
        rows = rows[rows["since_step"] > 0]  # Before the first step the program loads what it needs.
    starts = np.unique(rows["since_time"])
    if len(starts) < 2:
        return ()
    windows = (rows[rows["since_time"] == at] for at in (starts[0], *starts[1:][-8:]))
    first, *later = (sums_by_line(run, window[["stack", "bytes"]].tolist()) for window in windows)
    # Every window ends with one step's working memory allocated. The first, which is short, measures that.
    growth = Counter[Frame]()
    for window in later:
        growth.update({at: size for at, size in window.items() if size > max(1.5 * first[at], _LEAST_BYTES)})
    largest = growth.most_common(_MOST_SITES)
    return tuple(Site.at(run, frame) for frame, size in largest if size >= _LEAST_PART * largest[0][1])
