"""A ring around the view that has the keyboard's focus. Buttons and boxes have one in the style sheet."""

from __future__ import annotations

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtWidgets import QAbstractScrollArea, QFrame, QWidget


class FocusRing(QFrame):
    def __init__(self, around: QWidget) -> None:
        super().__init__(around)
        self.setObjectName("focus")
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setGeometry(around.rect())
        around.installEventFilter(self)
        self.show()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize and isinstance(watched, QWidget):
            self.setGeometry(watched.rect())
        elif event.type() == QEvent.Type.FocusOut:
            self.hide()
            self.deleteLater()
        return False


def mark_focus(widget: QWidget | None) -> None:
    """Once Tab has been used. Until then the ring would only distract."""
    by_keyboard = Qt.WidgetAttribute.WA_KeyboardFocusChange
    if isinstance(widget, QAbstractScrollArea) and widget.window().testAttribute(by_keyboard):
        FocusRing(widget)
