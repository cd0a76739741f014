"""The main window: it opens runs, and shows the welcome, the progress or the workspace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtCore import QSize
from PySide6.QtGui import (
    QAction,
    QActionGroup,
    QCloseEvent,
    QDragEnterEvent,
    QDropEvent,
    QGuiApplication,
    QKeySequence,
)
from PySide6.QtWidgets import QFileDialog, QMainWindow, QStackedWidget, QWidget

from memviewer.gui.core import theme
from memviewer.gui.core.jobs import Jobs
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.keys import NAVIGATION, list_keys
from memviewer.gui.model.demo import record_demo
from memviewer.gui.model.opening import Request, open_subjects
from memviewer.gui.model.subject import Subject
from memviewer.gui.model.text import literal
from memviewer.gui.preferences import Preferences
from memviewer.gui.welcome import Loading, Welcome, icon
from memviewer.gui.widgets.controls import Notice
from memviewer.gui.workspace import PANELS, Workspace

SIZE = QSize(1440, 900)
_FILES = "Recordings and snapshots (*.h5 *.pickle *.pkl *.json *.gz *.html);;All files (*)"


class Window(QMainWindow):
    def __init__(self, preferences: Preferences) -> None:
        super().__init__()
        self.preferences = preferences
        self.workspace: Workspace | None = None
        self.jobs = Jobs(self)
        self.welcome = Welcome(self.browse, self.open_demo, lambda source: self.open(Request((source,))))
        self.loading = Loading(self._cancel)
        self.notice = Notice(self)
        self._pages = QStackedWidget()
        self._pages.addWidget(self.welcome)
        self._pages.addWidget(self.loading)
        self._dark: bool | None = None
        self._run_actions = self._add_menus()
        self.setCentralWidget(self._pages)
        self.setWindowIcon(icon())
        self.setAcceptDrops(True)
        self.jobs.progressed.connect(self.loading.advance)
        QGuiApplication.styleHints().colorSchemeChanged.connect(self._apply_theme)
        if not preferences.restore_geometry(self):
            self.resize(self.screen().availableSize().boundedTo(SIZE))
        self._apply_theme()
        self.show_welcome()

    @property
    def idle(self) -> bool:
        return self.jobs.idle and (self.workspace is None or self.workspace.session.jobs.idle)

    def open(self, request: Request, failed: Callable[[str], None] | None = None) -> None:
        self._begin(f"Opening {', '.join(request.sources)}"[:200])
        self.jobs.submit(
            "open",
            lambda: open_subjects(request, self.jobs.progress, self.jobs.on_cancel),
            lambda s: self._show(request, s),
            failed or self._return,
        )

    def open_demo(self) -> None:
        self._begin("Starting the demo")
        self.jobs.submit(
            "open",
            lambda: record_demo(self.jobs.progress),
            lambda path: self.open(Request((path,))),
            self._return,
        )

    def show_welcome(self) -> None:
        self._drop_workspace()
        self.setWindowTitle("memviewer")
        self._return()

    def use_theme(self, name: str) -> None:
        self.preferences.theme = name
        self._apply_theme()

    def browse(self) -> None:
        self._ask("Open", QFileDialog.FileMode.ExistingFiles, lambda paths: self.open(Request(tuple(paths))))

    def browse_to_compare(self) -> None:
        if self.workspace is not None:
            now = self.workspace.session.request
            self._ask(
                "The run before the change",
                QFileDialog.FileMode.ExistingFile,
                lambda paths: self.open(
                    Request((paths[0], now.sources[-1]), None, now.remote_command, compare=True)
                ),
            )

    def browse_to_export(self) -> None:
        picture = self._pages.grab()

        def save(paths: Sequence[str]) -> None:
            self.notice.say(
                f"Saved {paths[0]}" if picture.save(paths[0], "PNG") else f"Cannot write {paths[0]}"
            )

        self._ask("Export as PNG", QFileDialog.FileMode.AnyFile, save)

    def _ask(self, title: str, mode: QFileDialog.FileMode, then: Callable[[Sequence[str]], None]) -> None:
        saving = mode == QFileDialog.FileMode.AnyFile
        dialog = QFileDialog(self, title, "", "Pictures (*.png)" if saving else _FILES)
        dialog.setFileMode(mode)
        if saving:
            dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
            dialog.setDefaultSuffix("png")
        dialog.filesSelected.connect(then)
        dialog.finished.connect(dialog.deleteLater)
        dialog.open()

    def _begin(self, text: str) -> None:
        self.jobs.cancel("open")
        self.loading.advance(None, text)
        self._pages.setCurrentWidget(self.loading)
        self._enable(False)

    def _cancel(self) -> None:
        self.jobs.cancel("open")
        self._return()

    def _return(self, error: str = "") -> None:
        """Go back to the run that was open, or else to the welcome page."""
        self.loading.advance(0, "")
        self.welcome.present(self.preferences.recent, error)
        self._pages.setCurrentWidget(self.workspace or self.welcome)
        self._enable(self.workspace is not None)
        if error and self.workspace is not None:
            self.notice.say(error)

    def _enable(self, enabled: bool) -> None:
        for action in self._run_actions:
            action.setEnabled(enabled)

    def _show(self, request: Request, subjects: list[Subject]) -> None:
        self._drop_workspace()
        session = OpenRuns(subjects, request, bool(self._dark), self)
        session.noticed.connect(self.notice.say)
        self.workspace = Workspace(session, self.preferences.keep_splitters)
        self.preferences.remember(request.sources)
        self._pages.addWidget(self.workspace)
        self._return()
        self.workspace.timeline.setFocus()
        self.setWindowTitle(literal(f"{', '.join(run.name for run in session.runs)} \u2013 memviewer"))
        session.analyse()

    def _drop_workspace(self) -> None:
        if self.workspace is not None:
            self._pages.removeWidget(self.workspace)
            self.workspace.session.close()
            self.workspace.session.deleteLater()
            self.workspace.deleteLater()
            self.workspace = None

    def _apply_theme(self) -> None:
        dark = {"light": False, "dark": True}.get(self.preferences.theme, theme.system_is_dark())
        if dark != self._dark:
            self._dark = dark
            theme.apply(self, dark)
            if self.workspace is not None:
                self.workspace.session.state.change(dark=dark)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        self.open(Request(tuple(url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile())))

    def closeEvent(self, event: QCloseEvent) -> None:
        self.preferences.save_geometry(self)
        self.jobs.cancel_all()
        self.jobs.join()
        self.notice.dismiss()
        self._drop_workspace()

    def _add_menus(self) -> list[QAction]:
        """Build the menu bar, and return the actions that need an open run."""
        bar = self.menuBar()
        file, go, view, about = (bar.addMenu(name) for name in ("&File", "&Go", "&View", "&Help"))

        def add(menu: QWidget, text: str, keys: tuple[str, ...], do: Callable[[], object]) -> QAction:
            action = QAction(text, self)
            action.setShortcuts([QKeySequence(key) for key in keys])
            action.triggered.connect(lambda: do())
            menu.addAction(action)
            return action

        def in_workspace(do: Callable[[Workspace], object]) -> None:
            if self.workspace is not None:
                do(self.workspace)

        add(file, "Open…", ("Ctrl+O",), self.browse)
        needy = [
            add(file, "Compare with an earlier run…", (), self.browse_to_compare),
            add(file, "Export as PNG…", ("Ctrl+E",), self.browse_to_export),
            add(file, "Close the run", ("Ctrl+W",), self.show_welcome),
        ]
        add(file, "Quit", ("Ctrl+Q",), self.close)
        needy += [
            add(go, command.text, command.keys, partial(in_workspace, command.do)) for command in NAVIGATION
        ]
        for number, (name, (title, _, _)) in enumerate(PANELS.items(), 1):
            choose = partial(Workspace.show_panel, name=name)
            needy.append(add(view, title, (str(number % 10),), partial(in_workspace, choose)))
        view.addSeparator()
        themes = QActionGroup(self)
        for name in ("system", "light", "dark"):
            action = add(view, f"{name.capitalize()} theme", (), partial(self.use_theme, name))
            action.setCheckable(True)
            action.setChecked(name == self.preferences.theme)
            themes.addAction(action)
        add(about, "Keys", ("?", "Shift+?", "F1"), lambda: list_keys(self))
        return needy
