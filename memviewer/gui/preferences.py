"""What the window remembers from one start to the next."""

from __future__ import annotations

import os
from collections.abc import Iterable

from PySide6.QtCore import QByteArray, QSettings
from PySide6.QtWidgets import QWidget

from memviewer.gui.widgets.controls import Splitter
from recorder.format.masking import masked

_MOST_RECENT = 8


class Preferences:
    """With no `settings`, as for a screenshot, nothing is read or kept."""

    def __init__(self, settings: QSettings | None) -> None:
        self._settings = settings
        self._theme = str(self._get("theme") or "system")

    def _get(self, key: str) -> object:
        return None if self._settings is None else self._settings.value(key)

    def _set(self, key: str, value: object) -> None:
        if self._settings is not None:
            self._settings.setValue(key, value)

    @property
    def theme(self) -> str:
        """`system`, `light` or `dark`."""
        return self._theme

    @theme.setter
    def theme(self, name: str) -> None:
        self._theme = name
        self._set("theme", name)

    @property
    def recent(self) -> list[str]:
        saved = self._get("recent")
        # Qt gives back a list of one as its item.
        return [item for item in (saved if isinstance(saved, list) else [saved]) if isinstance(item, str)]

    def remember(self, sources: Iterable[str]) -> None:
        new = [os.path.abspath(source) if os.path.exists(source) else source for source in sources]
        self._set("recent", list(dict.fromkeys([*new, *self.recent]))[:_MOST_RECENT])

    def restore_geometry(self, window: QWidget) -> bool:
        saved = self._get("geometry")
        return isinstance(saved, QByteArray) and window.restoreGeometry(saved)

    def save_geometry(self, window: QWidget) -> None:
        self._set("geometry", window.saveGeometry())

    def keep_splitters(self, parent: QWidget) -> None:
        """Restore their sizes now, and save them whenever the user moves one."""
        for splitter in parent.findChildren(Splitter):
            key = f"layout/{splitter.objectName()}"
            if isinstance(saved := self._get(key), QByteArray):
                splitter.restoreState(saved)
            splitter.splitterMoved.connect(lambda *_, key=key, one=splitter: self._set(key, one.saveState()))

    def reset_splitters(self, parent: QWidget) -> None:
        if self._settings is not None:
            self._settings.remove("layout")
        for splitter in parent.findChildren(Splitter):
            splitter.reset()

    @property
    def command(self) -> tuple[str, str]:
        """The last that was recorded, and its folder. One with a credential is not kept."""
        return str(self._get("command") or ""), str(self._get("folder") or os.getcwd())

    @command.setter
    def command(self, both: tuple[str, str]) -> None:
        self._set("command", both[0] if masked(both[0]) == both[0] else "")
        self._set("folder", both[1])
