"""Works a window with real mouse and key events, and waits for it to catch up after each."""

import numpy as np
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QAction, QHelpEvent, QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QAbstractScrollArea, QApplication, QFileDialog, QToolTip

from memviewer.gui.app import settle
from memviewer.gui.model.opening import Request
from memviewer.gui.model.page import WRAP_HINT
from memviewer.gui.model.rows import flatten
from memviewer.gui.model.views import PANES, view_of

LEFT, PLAIN = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier


class User:
    def __init__(self, window, qtbot):
        self.window, self._qtbot = window, qtbot

    @property
    def space(self):
        return self.window.workspace

    @property
    def view(self):
        return self.space.session.state.view

    @property
    def panel(self):
        return self.space.panel(self.view.panel)

    @property
    def details(self):
        return self.space.details.text.toPlainText().replace(WRAP_HINT, "")

    def lane(self, key):
        return self.space.charts.step if key == "step" else self.space.charts.timeline.tracks[key]

    @property
    def verdict(self):
        return f"{self.space.verdict.tag.text()} {self.space.verdict.sentence.text()}"

    @property
    def clipboard(self):
        return QApplication.clipboard().text()

    def readings(self, key):
        """What a lane's legend says."""
        track = self.lane(key)
        return dict(zip((curve.label for curve in track.lane.curves), track.values(), strict=True))

    def rest(self):
        settle(self.window)

    def wait(self, condition):
        self._qtbot.waitUntil(lambda: bool(condition()), timeout=120_000)

    def open(self, *sources, **request):
        self.window.open(Request(tuple(map(str, sources)), **request))
        self.rest()

    def press(self, *keys):
        for key in keys:
            QTest.keySequence(QApplication.focusWidget() or self.window, QKeySequence(key))
            self.rest()

    def type(self, text):
        QTest.keyClicks(QApplication.focusWidget(), text)
        self.rest()

    def go_to(self, text):
        self.press("G")
        self.wait(lambda: QApplication.activeWindow() is not self.window and QApplication.focusWidget())
        self.type(text)
        self.press("Return")
        self.window.activateWindow()
        self.wait(self.window.isActiveWindow)

    def spot(self, track, x):
        return QPoint(round(track.to_pixel(x)), round(track.area().center().y()))

    def _in_window(self, widget, point):
        point = widget.rect().center() if point is None else QPointF(point).toPoint()
        return widget.mapTo(self.window, point)

    def click(self, widget, point=None, twice=False, modifier=PLAIN):
        """Through the window, so that what is hidden or covered cannot be clicked."""
        act = QTest.mouseDClick if twice else QTest.mouseClick
        act(self.window.windowHandle(), LEFT, modifier, self._in_window(widget, point))
        self.rest()

    def hover(self, widget, point=None):
        QTest.mouseMove(self.window.windowHandle(), self._in_window(widget, point))
        self.rest()

    def drag(self, widget, start, end, modifier=PLAIN):
        handle, start, end = self.window.windowHandle(), *(self._in_window(widget, p) for p in (start, end))
        QTest.mousePress(handle, LEFT, modifier, start)
        for point in ((start + end) / 2, end):
            QTest.mouseEvent(QTest.MouseAction.MouseMove, handle, Qt.MouseButton.NoButton, modifier, point)
        QTest.mouseRelease(handle, LEFT, modifier, end)
        self.rest()

    def wheel(self, widget, point, notches, modifier=PLAIN):
        where = QPointF(self._in_window(widget, point))
        QTest.wheelEvent(self.window.windowHandle(), where, QPoint(0, 120 * notches), QPoint(), modifier)
        self.rest()

    def tip(self, widget, point):
        point = QPointF(point).toPoint()
        widget = widget.viewport() if isinstance(widget, QAbstractScrollArea) else widget
        QApplication.sendEvent(widget, QHelpEvent(QHelpEvent.Type.ToolTip, point, widget.mapToGlobal(point)))
        return QToolTip.text()

    def choose(self, combo, text):
        """By keyboard, as from its list."""
        wanted = next(n for n in range(combo.count()) if text in combo.itemText(n))
        combo.setFocus()
        if combo.currentIndex() != wanted:
            combo.setCurrentIndex(wanted - 1 if wanted else 1)
            self.press("Down" if wanted else "Up")

    def show(self, pane):
        """By its tabs."""
        tabs, panes, view = self.space.tabs, self.space.panes, view_of(pane)
        self.click(tabs, tabs.tabRect(list(PANES).index(view)).center())
        if self.view.panel != pane:
            self.click(panes, panes.tabRect(PANES[view].index(pane)).center())

    def action(self, text):
        return next(action for action in self.window.findChildren(QAction) if action.text() == text)

    def answer_dialog(self, path):
        self.wait(lambda: isinstance(QApplication.activeWindow(), QFileDialog))
        # Not typed: the completer's list opens whenever its folder has been read, and takes keys and focus.
        QApplication.focusWidget().setText(str(path))
        self.press("Return")
        self.wait(lambda: not any(dialog.isVisible() for dialog in self.window.findChildren(QFileDialog)))
        self.window.activateWindow()
        self.wait(self.window.isActiveWindow)
        self.rest()

    def pixels(self, chart):
        """Those of its plot, as rows of ARGB values."""
        picture = chart.grab(chart.area().toRect()).toImage()
        return np.frombuffer(picture.constBits(), np.uint32).reshape(picture.height(), -1).copy()

    def row(self, table, text):
        return next(row for row in flatten(table.rows.rows) if text in f"{row.tip} {row.values[0]}")

    def click_row(self, table, row, modifier=PLAIN):
        index = table.rows.index_of(row)
        table.scrollTo(index)
        self.click(table.viewport(), table.visualRect(index).center(), modifier=modifier)

    def follow_link(self, text):
        browser, links = self.space.details.text, self.space.details.page.links
        target = f"link:{next(number for number, link in enumerate(links) if text in link.text)}"
        size, bar = browser.viewport().size(), browser.verticalScrollBar()
        for scrolled in range(0, bar.maximum() + size.height(), size.height() // 2):
            bar.setValue(scrolled)
            points = (QPoint(x, y) for y in range(0, size.height(), 5) for x in range(0, size.width(), 10))
            if point := next((point for point in points if browser.anchorAt(point) == target), None):
                return self.click(browser.viewport(), point)
        raise AssertionError(f"the link {text} cannot be reached")
