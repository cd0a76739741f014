"""What the hooks on the training loop share with the probes."""

from ..runtime.weak import WeakTable
from .fast_path import FastPath


class Loop:
    """What the hooks on the training loop have seen."""

    def __init__(self) -> None:
        self.optimizers: WeakTable[None] = WeakTable()
        self.in_backward: set[int] = set()
        """Threads, by their identifier."""
        self.stop_backward = True
        """Whether a backward must first see the recorder, because a sample is due."""
        self.fast_path = FastPath()
