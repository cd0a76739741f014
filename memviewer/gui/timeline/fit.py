"""The controls of `memviewer fit`, under the step that they change."""

from __future__ import annotations

from collections.abc import Callable

from PySide6.QtWidgets import QCheckBox, QSpinBox

from memviewer.analysis.fit import Changes
from memviewer.common.units import parse_bytes
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.curves import Curve
from memviewer.gui.model.state import View
from memviewer.gui.model.step_chart import Outcome, predict
from memviewer.gui.model.text import tooltip
from memviewer.gui.widgets.controls import Bar, Caption, Choice, Tag, label, search_box
from memviewer.gui.widgets.feed import Feed

_LARGEST_BATCH = 1 << 24
_INKS = {"FITS": "good", "TOO BIG": "leak"}
_OPTIMIZERS = {
    "same optimizer": None,
    "SGD": "sgd",
    "SGD, momentum": "momentum",
    "Adam": "adam",
    "fused Adam": "fused",
}


class FitControls(Bar):
    def __init__(self, session: OpenRuns, draw: Callable[[list[Curve]], None]) -> None:
        self.result = Caption("")
        super().__init__(self.result)
        self._draw = draw
        self._recorded_batch: int | None = None
        self._question = Changes(), ""
        self.batch = QSpinBox(prefix="batch ", minimum=1, maximum=_LARGEST_BATCH)
        self.batch.setKeyboardTracking(False)
        self.batch.setAccessibleName("Batch size")
        self.batch.setFixedWidth(104)
        self.accumulate = QCheckBox("accumulate")
        self.accumulate.setToolTip(tooltip("Gradients are summed over several batches"))
        self.checkpoint = Choice("Checkpoint each module of a class", self._ask, ("no checkpoints", None))
        self.checkpoint.setMaximumWidth(180)
        self.bf16 = QCheckBox("bf16")
        self.bf16.setToolTip(tooltip("The forward pass and the loss run under autocast"))
        self.optimizer = Choice("Another optimizer", self._ask, *_OPTIMIZERS.items())
        self.memory = search_box("Memory")
        self.memory.setToolTip(tooltip("The size of another device, as 24GiB"))
        self.memory.setFixedWidth(88)
        self.tag = Tag()
        controls = (self.batch, self.accumulate, self.checkpoint, self.bf16, self.optimizer, self.memory)
        self.lead(label("What if", "strong"), *controls, self.tag)
        for signal in (
            self.batch.valueChanged,
            self.accumulate.toggled,
            self.bf16.toggled,
            self.memory.editingFinished,
        ):
            signal.connect(self._ask)
        self._feed = Feed(
            self, session, lambda view: (view.step, self._question), self._load, self._present, self._failed
        )

    def _ask(self, *_: object) -> None:
        same = self._recorded_batch in (None, self.batch.value())
        changes = Changes(
            None if same else self.batch.value(),
            self.accumulate.isChecked(),
            (self.checkpoint.value,) if self.checkpoint.value else (),
            self.bf16.isChecked(),
            self.optimizer.value,
        )
        self._question = changes, self.memory.text().strip()
        self._feed.sync()

    def _load(self, view: View) -> Outcome | None:
        changes, memory = self._question
        if view.step is None:
            return None
        return predict(view.subject, view.step, changes, parse_bytes(memory) if memory else None)

    def _present(self, outcome: Outcome | None) -> None:
        if outcome is None:
            return
        self.batch.setEnabled(outcome.batch_size is not None)
        options = [("no checkpoints", None), *((f"checkpoint {name}", name) for name in outcome.classes)]
        chosen = self.checkpoint.value
        self.checkpoint.offer(options, chosen if chosen in outcome.classes else None)
        if outcome.batch_size != self._recorded_batch:
            self._recorded_batch = outcome.batch_size
            self.batch.setValue(outcome.batch_size or 1)
        self.tag.say(outcome.tag, _INKS.get(outcome.tag, "warning"))
        self.result.say(outcome.text)
        self.result.setToolTip(tooltip(*outcome.tip or [outcome.text]))
        self._draw(outcome.curves)

    def _failed(self, reason: str) -> None:
        self.tag.say("", "note")
        self.result.say(f"No estimate: {reason}.")
        self._draw([])
