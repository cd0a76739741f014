"""The pages before a run is open: the welcome, and the progress of loading."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QHBoxLayout, QListWidget, QProgressBar, QVBoxLayout, QWidget

from memviewer.gui.core.theme import font
from memviewer.gui.model.text import literal
from memviewer.gui.widgets.controls import button, label

_CENTRE = Qt.AlignmentFlag.AlignHCenter
_WIDTH = 560


def icon() -> QIcon:
    return QIcon(str(Path(__file__).with_name("icon.svg")))


def _centred(page: QWidget, *widgets: QWidget) -> None:
    column = QVBoxLayout(page)
    column.setSpacing(12)
    column.addStretch(2)
    for widget in widgets:
        column.addWidget(widget, 0, _CENTRE)
    column.addStretch(3)


class Welcome(QWidget):
    def __init__(
        self, browse: Callable[[], None], demo: Callable[[], None], reopen: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._sources: Sequence[str] = ()
        picture, title, command = label(), label("memviewer"), label("memviewer run train.py")
        picture.setPixmap(icon().pixmap(72, 72))
        title.setFont(font(2.2, bold=True))
        command.setFont(font(1.1, fixed=True))
        command.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.demo = button(
            "Try the demo", demo, "Trains a small leaking agent and opens the recording", "large"
        )
        row = QHBoxLayout(buttons := QWidget())
        row.addWidget(button("Open a run…", browse, style="primary"))
        row.addWidget(self.demo)
        self.error = label(style="error")
        self.recent = QListWidget()
        self.recent.setAccessibleName("Recent files")
        self.recent.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.recent.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.recent.setSpacing(2)
        for signal in (self.recent.clicked, self.recent.activated):
            signal.connect(lambda index: reopen(self._sources[index.row()]))
        self._heading = label("Recent", "muted")
        for widget in (self.error, self._heading, self.recent):
            widget.setFixedWidth(_WIDTH)
        _centred(
            self,
            picture,
            title,
            label("Find out why a PyTorch run leaks or runs out of memory."),
            buttons,
            label(
                "Or drop a recording or a PyTorch CUDA snapshot here. To record your own program:", "muted"
            ),
            command,
            self.error,
            self._heading,
            self.recent,
        )

    def present(self, recent: Sequence[str], error: str = "") -> None:
        self._sources = recent
        self.error.setText(literal(error))
        self.recent.clear()
        self.recent.addItems([literal(source) for source in recent])
        self.recent.setFixedHeight(len(recent) * (self.recent.sizeHintForRow(0) + 4) + 4)
        self.recent.setVisible(bool(recent))
        self._heading.setVisible(bool(recent))


class Loading(QWidget):
    def __init__(self, cancel: Callable[[], None]) -> None:
        super().__init__()
        self.text = label()
        self.bar = QProgressBar()
        self.bar.setTextVisible(False)
        self.bar.setFixedWidth(320)
        self.cancel = button("Cancel", cancel)
        self.cancel.setShortcut("Esc")
        _centred(self, self.text, self.bar, self.cancel)

    def advance(self, fraction: float | None, text: str) -> None:
        self.text.setText(literal(text))
        self.bar.setRange(0, 0 if fraction is None else 1000)
        self.bar.setValue(int(1000 * (fraction or 0)))
