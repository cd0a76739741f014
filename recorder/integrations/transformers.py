"""`Trainer(..., callbacks=[RecorderCallback("run.h5")])`, for Hugging Face transformers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import TrainerCallback

from ..runtime.patches import Patch, remove_all
from .stages import Stages

__all__ = ["RecorderCallback"]


class RecorderCallback(TrainerCallback):
    """Records `train` into `path`, and a separate `evaluate` or `predict` beside it, as `run-eval.h5`.

    With `log_memory`, the loggers of `report_to` get the memory curves too.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", *, log_memory: bool = False) -> None:
        self._stages, self._logs = Stages(path), log_memory
        self._patches: list[Patch] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stages.start("train")
        self._stages.enter("train")
        remove_all(self._patches)
        # Only the sender of an event knows the loggers.
        sender = sys._getframe(1).f_locals.get("self")
        for callback in getattr(sender, "callbacks", ()) if self._logs else ():
            if any(
                kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__
            ):
                self._patches.append(
                    Patch(callback, "on_log", partial(self._log_with_memory, callback.on_log))
                )

    def _log_with_memory(self, on_log: Callable[..., Any], *args: Any, logs: Any, **kwargs: Any) -> Any:
        """Add to the trainer's own entry. Some loggers count each call as a step, so there is no second."""
        return on_log(*args, logs={**logs, **self._stages.memory()}, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stages.step()
        self.on_epoch_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # No event opens an evaluation, but by now the trainer has decided on one.
        if control.should_evaluate:
            self._stages.enter("eval")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._stages.stage is None:
            self._stages.start("eval")
        self._stages.enter("eval")
        if self._stages.stage == "eval":
            self._stages.step()

    def on_evaluate(self, args: Any, state: Any, control: Any, *more: Any, **kwargs: Any) -> None:
        self._stages.leave("eval")
        if self._stages.stage == "eval":
            self._stages.stop()

    on_predict = on_evaluate

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        remove_all(self._patches)
        self._stages.stop()
