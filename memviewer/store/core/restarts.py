"""Renumber steps. When a better source of steps appears, all earlier rows belong to step 0."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from memviewer.store.core.tables import Rows
from recorder.storage.rows import copied


class Restarts:
    def __init__(self, step_sources: Rows) -> None:
        self.count = len(step_sources)
        latest = dict(zip(step_sources["process"].tolist(), step_sources["time"].tolist(), strict=True))
        self._processes = np.array([*sorted(latest), np.iinfo("i8").max])
        self._times = np.array([*(latest[process] for process in sorted(latest)), -np.inf])
        self._last = np.fmax.reduce(self._times)

    def before(self, processes: npt.NDArray[Any], times: npt.NDArray[Any]) -> npt.NDArray[np.bool_]:
        """Which rows come before their process's last restart."""
        early: npt.NDArray[np.bool_] = times < self._last
        if early.any():
            places = np.searchsorted(self._processes, processes[early])
            early[early] = (self._processes[places] == processes[early]) & (
                times[early] < self._times[places]
            )
        return early

    def applied(self, rows: Rows) -> Rows:
        """Rows of a table, or of a zoom level, with the steps before a restart made 0."""
        names = rows.dtype.names or ()
        for step, time in (("step", "time"), ("step.low", "time.low"), ("step.high", "time.high")):
            if {"process", step, time} <= set(names):
                early = self.before(rows["process"], rows[time]) & (rows[step] > 0)
                if early.any():
                    rows = copied(rows)
                    rows[step][early] = 0
        return rows
