"""Keeps a widget supplied with the data for the current view."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from PySide6.QtCore import QEvent, QObject
from PySide6.QtWidgets import QWidget

from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.state import View


class Feed(QObject):
    """Runs `load` off the UI thread when the widget is visible and `inputs` has changed.

    `load` says that there is nothing to show by raising `MemviewerError`, whose text goes to `failed`.
    """

    def __init__(
        self,
        widget: QWidget,
        session: OpenRuns,
        inputs: Callable[[View], object],
        load: Callable[[View], Any],
        present: Callable[[Any], None],
        failed: Callable[[str], None],
    ) -> None:
        super().__init__(widget)
        self._widget, self._session = widget, session
        self._inputs, self._load, self._present, self._failed = inputs, load, present, failed
        self._asked: object = self
        self._failed_on: object = None
        widget.installEventFilter(self)
        session.state.listen(lambda view: self.sync())

    def sync(self) -> None:
        view = self._session.state.view
        # A live run may by now have what was missing, or have its connection back.
        again = self._failed_on is not None and self._failed_on is not view.subject
        if self._widget.isVisible() and ((inputs := self._inputs(view)) != self._asked or again):
            self._asked, self._failed_on = inputs, None
            self._session.jobs.submit(
                self, lambda: self._load(view), self._present, partial(self._fail, view)
            )

    def _fail(self, view: View, reason: str) -> None:
        self._failed_on = view.subject
        self._failed(reason)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Show, QEvent.Type.Resize):
            self.sync()
        return False
