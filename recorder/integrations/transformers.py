"""`Trainer(..., callbacks=[RecorderCallback("run.h5")])`, for Hugging Face transformers."""

from __future__ import annotations

import os
import sys
from typing import Any

from transformers import TrainerCallback

from .stages import Stages

__all__ = ["RecorderCallback"]


class RecorderCallback(TrainerCallback):
    """Records `train` into `path`, and a separate `evaluate` or `predict` beside it, as `run-eval.h5`.

    With `log_memory`, the loggers of `report_to` get the memory curves too.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", *, log_memory: bool = False) -> None:
        self._stages, self._logs = Stages(path), log_memory

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._logs or self._stages.stage != "train":
            return
        # The loggers have had this event already, and only its sender knows them.
        sender = sys._getframe(1).f_locals.get("self")
        for callback in getattr(sender, "callbacks", ()):
            if any(
                kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__
            ):
                callback.on_log(args, state, control, **{**kwargs, "logs": self._stages.memory()})

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stages.start("train")
        self._stages.enter("train")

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
        self._stages.stop()
