"""Leave ordinary optimizer steps to the native hook.

Python that runs once a step meets cold caches, and takes several times longer than in a loop. So after a step
the probes say until when they have nothing to do, and the hook writes the rows that far by itself. It gives
the step back to Python when anything else happens, and it is stopped whenever a thread enters the recorder.
"""

from __future__ import annotations

from typing import Any

_LONGEST_SECONDS = 2.0
"""The timer stops it sooner. This is for a timer that gets no turn."""


class Plan:
    """What the hook is to write, and for how long. Each probe adds to it."""

    def __init__(self) -> None:
        self.last_step = 1 << 62
        self.host_row = b""
        self.clock = (0, 0)
        """The hook's clock at step 0, and the tensor bytes that are older than the hook, or -1."""
        self.gpu_rows: dict[int, bytes] = {}

    def end_before(self, step: float) -> None:
        self.last_step = int(min(self.last_step, step - 1))


class FastPath:
    def __init__(self) -> None:
        self._hook: Any = None
        self.take_step: Any = None
        """Called with an optimizer that has stepped, it says whether that step is now recorded."""
        self._before = 0

    def use(self, hook: Any) -> None:
        """`hook` is the `_hook` module, which may have served an earlier recording or a parent process."""
        self._before = hook.fast_steps()[0]
        self._hook, self.take_step = hook, hook.fast_step

    def steps(self) -> tuple[int, float]:
        """How many it has taken in all, and the time of the last."""
        count, time = self._hook.fast_steps() if self._hook else (0, 0.0)
        return count - self._before, time

    def start(self, optimizer: object, step: int, since: float, plan: Plan, place: tuple[int, ...]) -> None:
        """`since` is when the next step began, and `place` where in the journal its rows go."""
        rows = plan.host_row + b"".join(plan.gpu_rows.values())
        span = (step, plan.last_step, since, since + _LONGEST_SECONDS)
        self._hook.start_fast_path(optimizer, place, span, plan.clock, rows, bytes(plan.gpu_rows))

    def stop(self) -> tuple[int, int]:
        """Gives the mark of the file that it last had, and the size at which it left that file."""
        return self._hook.stop_fast_path() if self._hook else (0, 0)
