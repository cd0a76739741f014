"""What the callbacks share: a recording, and phases, that begin in one call and end in another."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Any

from ..api import Recorder


class Stages:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._recorder: Recorder | None = None
        self._phases: dict[str, AbstractContextManager[None]] = {}
        self.stage: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Frameworks pickle their callbacks to start ranks, and each rank records for itself.
        return Stages, (self._path,)

    def start(self, stage: str) -> None:
        """Stages other than `train` get files of their own, so that none pushes the training's aside."""
        self.stop()
        stem, suffix = os.path.splitext(self._path)
        self._recorder = Recorder(self._path if stage == "train" else f"{stem}-{stage}{suffix}").start()
        self.stage = stage

    def stop(self, error: BaseException | None = None) -> None:
        for name in reversed(list(self._phases)):
            self.leave(name)
        recorder, self._recorder, self.stage = self._recorder, None, None
        if recorder is not None:
            recorder.__exit__(type(error) if error else None, error, None)

    def step(self) -> None:
        if self._recorder is not None:
            self._recorder.step()

    def memory(self) -> dict[str, float]:
        """Readings for the program's own logger, in MiB."""
        from .. import session
        from ..probes.allocations import Allocations
        from ..system.memory import resident_and_data

        sizes: dict[str, int | None] = {"resident": (resident_and_data() or [None])[0]}
        if (running := session.current()) is not None:
            allocations = running.find(Allocations)
            sizes["cpu_tensors"] = allocations.live_bytes() if allocations else None
            for probe in running.probes:
                sizes |= {
                    f"{name.replace(':', '')}_allocated": size for name, size in probe.allocated().items()
                }
        return {f"memory/{name}_mib": size / 2**20 for name, size in sizes.items() if size is not None}

    def enter(self, phase: str) -> None:
        if self._recorder is not None and phase not in self._phases:
            self._phases[phase] = self._recorder.phase(phase)
            self._phases[phase].__enter__()

    def leave(self, phase: str) -> None:
        if phase in self._phases:
            self._phases.pop(phase).__exit__(None, None, None)
