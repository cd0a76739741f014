"""The layout of an open run: findings and details at the side, the timeline above the tabs."""

from __future__ import annotations

from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QStackedWidget, QTabBar, QWidget

from memviewer.gui.core.session import OpenRuns
from memviewer.gui.header import Header
from memviewer.gui.model.state import View
from memviewer.gui.model.text import literal, tooltip
from memviewer.gui.panels.compare import Compare
from memviewer.gui.panels.details import Details
from memviewer.gui.panels.findings import Findings
from memviewer.gui.panels.flame import Flames
from memviewer.gui.panels.fragmentation import FragmentationPanel
from memviewer.gui.panels.graphs import GraphsPanel
from memviewer.gui.panels.leaks import Leaks
from memviewer.gui.panels.ledger import LedgerPanel
from memviewer.gui.panels.lifetimes import Addresses, LifetimesPanel
from memviewer.gui.panels.processes import Processes
from memviewer.gui.timeline.timeline import Timeline
from memviewer.gui.widgets.controls import UNLIMITED, column, label, splitter

PANELS: dict[str, tuple[str, str, Callable[[OpenRuns], QWidget] | None]] = {
    "timeline": ("Timeline", "Give the lanes the whole height", None),
    "leaks": ("Leaks", "Who holds the memory, and whose share grows", Leaks),
    "graphs": ("Graphs", "Autograd graphs that are kept alive", GraphsPanel),
    "flame": ("Flame graph", "Live memory by stack, holder or module", Flames),
    "fragmentation": (
        "Fragmentation",
        "The allocator's segments and blocks at the cursor",
        FragmentationPanel,
    ),
    "lifetimes": ("Lifetimes", "Every allocation from its birth to its end, stacked", LifetimesPanel),
    "addresses": ("Addresses", "Every allocation at its address, over time", Addresses),
    "ledger": ("Ledger", "Where every byte of the device is, and what other settings would do", LedgerPanel),
    "processes": ("Processes", "Ranks and workers side by side", Processes),
    "compare": ("Compare", "What changed from one run to the other", Compare),
}
_SIDE = 360


class Workspace(QWidget):
    def __init__(self, session: OpenRuns, built: Callable[[QWidget], None]) -> None:
        """`built` hears of the workspace and of each panel, to restore their layout."""
        super().__init__()
        self.session = session
        self.header, self.timeline = Header(session), Timeline(session)
        self.findings, self.details = Findings(session), Details(session)
        self.panels: dict[str, QWidget] = {}
        """Each is built when it is first shown."""
        self._built = built
        self._names = [name for name in PANELS if name != "compare" or len(session.runs) == 2]
        self._shown = ""
        self.banner = label(style="banner")
        self.tabs, self._pages = QTabBar(), QStackedWidget()
        self.tabs.setAccessibleName("Views")
        self.tabs.setExpanding(False)
        self.tabs.setDrawBase(False)
        for number, name in enumerate(self._names):
            self.tabs.addTab(PANELS[name][0])
            self.tabs.setTabToolTip(number, tooltip(f"{PANELS[name][1]} ({(number + 1) % 10})"))
        self.tabs.currentChanged.connect(lambda number: self.show_panel(self._names[number]))
        self._lower = column(self.tabs, self._pages)
        kind = session.runs[0].kind
        self._share = 42 if kind == "snapshot" else 58
        parts = (self.timeline, self._share), (self._lower, 100 - self._share)
        self._stack = splitter(Qt.Orientation.Vertical, kind, *parts)
        self._sizes: list[int] = []
        sides = splitter(
            Qt.Orientation.Horizontal, "side", (column(self.findings, self.details), 27), (self._stack, 73)
        )
        sides.setStretchFactor(0, 0)
        sides.setSizes([_SIDE, 1])
        column(self.header, self.banner, sides, inside=self)
        built(self)
        session.state.listen(self._update)
        session.state.announce()

    def show_panel(self, name: str) -> None:
        if name in self._names and name != self.session.state.view.panel:
            self.session.state.go(panel=name)

    def _update(self, view: View) -> None:
        warnings = "  ".join(literal(text) for text in view.subject.run.warnings[:3])
        self.banner.setText(warnings)
        self.banner.setVisible(bool(warnings))
        if view.panel == self._shown:
            return
        self._shown, build = view.panel, PANELS[view.panel][2]
        self.tabs.setCurrentIndex(self._names.index(view.panel))
        if build is None:
            self._sizes = (
                self._stack.sizes() if self.isVisible() else [100 * self._share, 100 * (100 - self._share)]
            )
            self._lower.setMaximumHeight(self.tabs.sizeHint().height())
        else:
            if view.panel not in self.panels:
                self.panels[view.panel] = build(self.session)
                self._pages.addWidget(self.panels[view.panel])
                self._built(self.panels[view.panel])
            self._pages.setCurrentWidget(self.panels[view.panel])
            self._lower.setMaximumHeight(UNLIMITED)
        self._pages.setVisible(build is not None)
        if build is not None and self._sizes:
            self._stack.setSizes(self._sizes)
            self._sizes = []
