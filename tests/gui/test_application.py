import threading

import pytest
from PySide6.QtCore import QMimeData, QPoint, QPointF, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QApplication

from memviewer.common.palette import colour
from memviewer.gui.core import theme
from memviewer.gui.core.jobs import Jobs
from memviewer.gui.model.opening import Request
from tests.gui.user import LEFT, PLAIN
from tests.support.cli import wait_until


@pytest.mark.filterwarnings("ignore:.*QDragEnterEvent")  # the constructor that older Qt has too
def test_a_dropped_file_opens_and_is_then_among_the_recent(start, long_run):
    user = start()
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(long_run)])
    how = (Qt.DropAction.CopyAction, data, LEFT, PLAIN)
    for event in (QDragEnterEvent(QPoint(9, 9), *how), QDropEvent(QPointF(9, 9), *how)):
        QApplication.sendEvent(user.window, event)
    user.rest()
    assert user.view.subject.process.steps == 200_000
    user.press("Ctrl+W")
    recent = user.window.welcome.recent
    assert user.space is None and recent.item(0).text() == str(long_run)
    user.click(recent.viewport(), recent.visualItemRect(recent.item(0)).center())
    assert user.view.subject.run.name == "long.h5"


def test_a_bad_file_is_named_and_what_was_open_stays(start, long_run, tmp_path):
    (bad := tmp_path / "<b>bad.h5").write_bytes(b"")
    user = start(bad)
    assert "<b>bad.h5" in user.window.welcome.error.text()
    assert user.window.welcome.error.textFormat() == Qt.TextFormat.PlainText
    user.open(long_run)
    user.open(bad)
    assert user.space.isVisible() and "<b>bad.h5" in user.window.notice.text()


def test_loading_shows_progress_and_can_be_cancelled(start, long_run):
    user = start()
    user.window.open(Request((str(long_run),)))
    assert user.window.loading.isVisible() and "long.h5" in user.window.loading.text.text()
    user.window.loading.cancel.click()
    user.rest()
    assert user.window.welcome.isVisible() and user.space is None and user.window.preferences.recent == []


def test_a_newer_request_replaces_a_waiting_one_and_a_cancelled_job_stops(qtbot):
    jobs, gate, heard, stopped = Jobs(), threading.Event(), [], threading.Event()
    for work in (gate.wait, lambda: "passed over", lambda: "newest"):
        jobs.submit("key", work, heard.append, heard.append)
    gate.set()
    qtbot.waitUntil(lambda: jobs.idle, timeout=60_000)
    assert heard == [True, "newest"]

    def endless():
        try:
            wait_until(lambda: jobs.progress(None, "working"))
        finally:
            stopped.set()

    jobs.submit("key", endless, heard.append, heard.append)
    jobs.cancel_all()
    jobs.join(60)
    assert stopped.is_set() and len(heard) == 2


def test_cancelling_cuts_short_a_job_that_reports_no_progress(qtbot):
    jobs, closed, reading, heard = Jobs(), threading.Event(), threading.Event(), []

    def read():
        jobs.on_cancel(closed.set)
        reading.set()
        closed.wait()

    jobs.submit("open", read, heard.append, heard.append)
    assert reading.wait(60)
    jobs.cancel("open")
    jobs.join(60)
    assert closed.is_set() and not heard


def test_the_theme_follows_the_system_until_one_is_chosen(start, long_run, monkeypatch):
    user = start(long_run)

    def background():
        return user.space.charts.timeline.main.grab().toImage().pixelColor(2, 30).name()

    assert background() == colour("base", dark=False)
    # The offscreen platform has no colour scheme that could be changed.
    monkeypatch.setattr(theme, "system_is_dark", lambda: True)
    QApplication.styleHints().colorSchemeChanged.emit(Qt.ColorScheme.Dark)
    user.rest()
    assert background() == colour("base", dark=True)
    user.window.use_theme("light")
    assert background() == colour("base", dark=False) and start().window.preferences.theme == "light"
