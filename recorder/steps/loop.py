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
        self.packs: bool | None = None
        """Whether hooks on saved tensors, as checkpointing has, were used. Watched only on an older torch."""
        self.watched = False
        """Whether the hooks have been there since torch was imported."""
        self.fast_path = FastPath()
