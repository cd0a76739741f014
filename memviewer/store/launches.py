"""Tell which files come from one distributed launch."""

from __future__ import annotations

import math
from typing import NamedTuple

from memviewer.store.core.run import Run
from memviewer.store.merged import MergedRun

_MARKS = ("env.WORLD_SIZE", "env.TORCHELASTIC_RUN_ID", "env.MASTER_PORT", "env.SLURM_JOB_ID")
_CLOCK_SECONDS = 5.0
"""How far the clocks of two machines may be apart."""


class _Share(NamedTuple):
    """A file's part in a launch."""

    run: Run
    ranks: frozenset[int]
    marks: tuple[str | None, ...]
    began: float
    ended: float

    def fits(self, other: _Share) -> bool:
        at_once = max(self.began, other.began) <= min(self.ended, other.ended) + _CLOCK_SECONDS
        return at_once and self.marks == other.marks and not self.ranks & other.ranks


def _share(run: Run) -> _Share | None:
    if not (ranked := [process for process in run.processes() if process.rank is not None]):
        return None
    facts, began = run.info(ranked[0].index), min(process.began for process in ranked)
    lasts = [run.tables.read(name, -1)["time"].tolist() for name in ("steps", "watch", "endings")]
    ended = math.inf if run.live else max([began, *(time for last in lasts for time in last)])
    ranks = frozenset(process.rank or 0 for process in ranked)
    return _Share(run, ranks, tuple(map(facts.get, _MARKS)), began, ended)


def merge_launches(runs: list[Run]) -> list[Run]:
    """Join the files that hold different ranks, with the same launch settings, at the same time."""
    shares = list(filter(None, map(_share, runs))) if len(runs) > 1 else []
    groups = {share.run: [share] for share in shares}
    # Where two launches look alike, the files that began closest together belong together.
    pairs = [(one, other) for place, one in enumerate(shares) for other in shares[:place] if one.fits(other)]
    for one, other in sorted(pairs, key=lambda pair: abs(pair[0].began - pair[1].began)):
        if all(a.fits(b) for a in groups[one.run] for b in groups[other.run]):
            group = sorted(groups[one.run] + groups[other.run], key=lambda share: min(share.ranks))
            groups.update({share.run: group for share in group})
    launches = dict.fromkeys(tuple(s.run for s in groups[run]) if run in groups else (run,) for run in runs)
    return [MergedRun(list(files)) if len(files) > 1 else files[0] for files in launches]
