"""`Trainer(callbacks=[RecorderCallback("run.h5")])`, for `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .stages import Stages

__all__ = ["RecorderCallback"]


def _bases() -> tuple[type, ...]:
    """Each of the two packages accepts only subclasses of its own `Callback`."""
    names = ("lightning.pytorch", "pytorch_lightning")
    used = [n for n in names if n in sys.modules] or [n for n in names if find_spec(n.partition(".")[0])]
    return tuple(import_module(name).Callback for name in used or names)


class RecorderCallback(*_bases()):  # type: ignore[misc]
    """Records `fit` into `path`, and `validate`, `test` and `predict` beside it, as `run-test.h5`.

    With `log_memory`, the trainer's loggers get the memory curves too.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", *, log_memory: bool = False) -> None:
        self._stages, self._logs = Stages(path), log_memory
        self._updates = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stages.start({"fit": "train", "validate": "eval"}.get(stage) or getattr(stage, "value", stage))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stages.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stages.stop(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._updates = trainer.global_step
        self._stages.enter("train")

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Accumulated batches are one step, and so are the updates of several optimizers.
        if trainer.global_step != self._updates:
            self._updates = trainer.global_step
            self._stages.step()
            interval = trainer.log_every_n_steps
            for logger in (
                trainer.loggers if self._logs and interval and self._updates % interval == 0 else ()
            ):
                # Lightning counts its own rows from 0, and some loggers refuse a step that goes back.
                logger.log_metrics(
                    self._stages.memory(), step=trainer.fit_loop.epoch_loop._batches_that_stepped
                )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stages.leave("train")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._stages.enter("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._stages.leave("eval")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._stages.enter("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._stages.enter("predict")

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._stages.stage != "train":
            self._stages.step()

    on_validation_batch_end = on_predict_batch_end = on_test_batch_end
