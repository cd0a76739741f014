import threading

import pytest
from PySide6.QtCore import QEvent, QSettings, QTimer
from PySide6.QtWidgets import QApplication, QToolTip

from memviewer.gui.app import application
from memviewer.gui.model.opening import Request
from memviewer.gui.preferences import Preferences
from memviewer.gui.window import Window
from tests.gui import programs
from tests.gui.scenes import write_steps
from tests.gui.user import User
from tests.support.cli import record
from tests.support.forked import record_all


@pytest.fixture(scope="session")
def qapp():
    return application()


@pytest.fixture
def start(qtbot, tmp_path, capfd):
    """Opens windows. Afterwards nothing of them may be left, and no job may have failed."""
    users, threads = [], set(threading.enumerate())

    def start(*sources, size=(1280, 720), **request):
        window = Window(Preferences(QSettings(str(tmp_path / "settings.ini"), QSettings.Format.IniFormat)))
        window.resize(*size)
        if sources:
            window.open(Request(tuple(map(str, sources)), **request))
        with qtbot.waitActive(window):
            window.show()
            window.activateWindow()
        users.append(user := User(window, qtbot))
        user.rest()
        return user

    yield start
    QToolTip.hideText()
    for user in users:
        user.window.close()
        assert [
            timer
            for timer in user.window.findChildren(QTimer)
            if timer.isActive() and not timer.isSingleShot()
        ] == []
        user.window.deleteLater()

    def nothing_is_left():
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        assert QApplication.allWidgets() == []
        assert set(threading.enumerate()) <= threads

    qtbot.waitUntil(nothing_is_left, timeout=60_000)
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture(scope="session")
def leaky(tmp_path_factory):
    return record(tmp_path_factory.mktemp("leaky"), programs.TRAINING, options=["--trace-steps", "20:23"])


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Of the leaks that need no workers, their loop without one, and two transformers with other heads."""
    scripts = {kind: text for kind, (text, _) in programs.LEAKS.items() if kind not in programs.IN_WORKERS}
    scripts |= {name: programs.TRANSFORMER.format(words=words) for name, words in programs.WORDS.items()}
    return record_all(tmp_path_factory.mktemp("recordings"), scripts | {"repaired": programs.REPAIRED})


@pytest.fixture(scope="session")
def in_workers(tmp_path_factory):
    scripts = {kind: programs.LEAKS[kind][0] for kind in programs.IN_WORKERS}
    return record_all(tmp_path_factory.mktemp("workers"), scripts)


@pytest.fixture(scope="session")
def long_run(tmp_path_factory):
    return write_steps(tmp_path_factory.mktemp("long") / "long.h5", 200_000, spike=programs.SPIKE)
