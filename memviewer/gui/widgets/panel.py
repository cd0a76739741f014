"""The frame of a tab: a bar of controls, and under it the content or the reason why there is none."""

from __future__ import annotations

from typing import Generic, TypeVar

from PySide6.QtWidgets import QStackedWidget, QWidget

from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model.state import View
from memviewer.gui.model.text import literal
from memviewer.gui.widgets.controls import Bar, Caption, column, label
from memviewer.gui.widgets.feed import Feed

T = TypeVar("T")


class Panel(QWidget, Generic[T]):
    def __init__(self, session: OpenRuns, content: QWidget) -> None:
        super().__init__()
        self.session, self.state = session, session.state
        self.caption = Caption()
        self.bar = Bar(self.caption)
        self.message = label("Reading…", "empty")
        self._pages = QStackedWidget()
        self._pages.addWidget(self.message)
        self._pages.addWidget(content)
        column(self.bar, self._pages, inside=self)
        self.feed = Feed(self, session, self.inputs, self.load, self._loaded, self._failed)

    def inputs(self, view: View) -> object:
        """What the content depends on."""
        raise NotImplementedError

    def load(self, view: View) -> T:
        """Runs off the UI thread, so it touches no widget."""
        raise NotImplementedError

    def present(self, data: T) -> None:
        raise NotImplementedError

    def _loaded(self, data: T) -> None:
        self._pages.setCurrentIndex(1)
        self.present(data)

    def _failed(self, reason: str) -> None:
        self.caption.say("")
        self.message.setText(literal(reason))
        self._pages.setCurrentIndex(0)
