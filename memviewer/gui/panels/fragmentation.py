"""The allocator at the cursor: its map, the sizes of its free blocks, and what pins its segments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PySide6.QtCore import Qt

from memviewer.analysis.allocator.fragmentation import Fragmentation, Pin, fragmentation
from memviewer.analysis.allocator.rasters import matching_stacks
from memviewer.analysis.flame import frame_label
from memviewer.common.errors import MemviewerError
from memviewer.common.palette import argb
from memviewer.common.units import counted, format_bytes
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.model import block_colours
from memviewer.gui.model.block_map import blend
from memviewer.gui.model.layouts import Moment, layout_at, moment_at, moments, new_blocks
from memviewer.gui.model.picks import BlockPick
from memviewer.gui.model.rows import Row, TableColumn
from memviewer.gui.model.state import View
from memviewer.gui.panels.block_view import BlockView, Picture
from memviewer.gui.panels.histogram import Histogram
from memviewer.gui.widgets.controls import Choice, search_box, splitter
from memviewer.gui.widgets.feed import Feed
from memviewer.gui.widgets.panel import Panel
from memviewer.gui.widgets.table import TableView
from memviewer.store.allocator import FREE, State
from recorder.format import Frame

_PINS = (TableColumn("Pinned by"), TableColumn("Strands", "bytes", "stranded", 8))
_DIMMED = 0.8


def _colouring(
    view: View, layout: State, by: str, search: str, start: Moment | None
) -> block_colours.Colouring:
    run, blocks = view.subject.run, layout.blocks
    used = blocks["state"] != FREE
    if by == "category":
        colouring = block_colours.by_category(blocks["category"], used, view.dark)
    elif by == "age":
        colouring = block_colours.by_age(blocks["order"], view.dark)
    else:
        colouring = block_colours.by_line(run, blocks["stack"], blocks["size"] * used, view.dark)
    if not search and start is None:
        return colouring
    lit = matching_stacks(run, search).take(blocks["stack"], mode="clip") if search else used
    if start is not None:
        lit = lit & new_blocks(layout, layout_at(view.subject, start))
    return colouring._replace(
        colours=blend(colouring.colours, argb("base", view.dark), np.where(lit, 0, _DIMMED))
    )


def _caption(view: View, moment: Moment, layout: State) -> str:
    used, whole = format_bytes(layout.allocated_bytes), format_bytes(layout.reserved_bytes)
    text = f"At {moment.name(view.subject)}: {used} of {whole} in use"
    if layout.device == "cpu":
        text = f"At {moment.name(view.subject)}: {used} of tensors, spread over {whole}"
    else:
        text += f", in {counted(len(layout.segments), 'segment')}"
    return f"{text}." if view.span is None else f"{text}. Blocks from before the dragged range are pale."


def _pin_rows(pins: Sequence[Pin], moment: Moment) -> list[Row]:
    rows = []
    for pin in pins:
        where = (
            frame_label(Frame(pin.site.file, pin.site.line, pin.site.function, True))
            if pin.site
            else "no line"
        )
        blocks = f"{counted(pin.blocks, 'block')} of {format_bytes(pin.bytes)} in all"
        tip = f"{where}: {blocks}" + f", held by {pin.holder}" * bool(pin.holder)
        rows.append(Row(tip, (where, pin.pinned_bytes), BlockPick(pin.address, *moment), tip=tip))
    return rows


class FragmentationPanel(Panel[tuple[Picture, str]]):
    def __init__(self, session: OpenRuns) -> None:
        state = session.state
        self.view, self.histogram = BlockView(state), Histogram(state)
        self.pins = TableView(state, _PINS, lambda row: state.go(pick=row.target), sort=1)
        self._side = splitter(Qt.Orientation.Vertical, "free", (self.histogram, 60), (self.pins, 40))
        self._options = ("category", "")
        super().__init__(
            session, splitter(Qt.Orientation.Horizontal, "map", (self.view, 73), (self._side, 27))
        )
        colours = [(f"by {name}", name) for name in ("category", "age", "line")]
        self.colour = Choice("What the colours of blocks mean", lambda _: self._choose(), *colours)
        self.arrangement = Choice(
            "How segments are laid out", self.view.pack, ("packed", True), ("one a row", False)
        )
        self.search = search_box("Find a frame")
        self.search.textChanged.connect(self._choose)
        self.bar.add(self.colour, self.arrangement, self.search)
        Feed(
            self._side,
            session,
            lambda v: (v.subject.key, moment_at(v)),
            self._measure,
            self._present_measures,
            lambda reason: None,
        )

    def _choose(self) -> None:
        self._options = (self.colour.value, self.search.text().strip())
        self.feed.sync()

    def inputs(self, view: View) -> object:
        return view.subject.key, moments(view), view.dark, self._options, len(view.subject.samples) > 0

    def load(self, view: View) -> tuple[Picture, str]:
        moment, start = moments(view)
        layout = layout_at(view.subject, moment)
        if not len(layout.segments):
            raise MemviewerError(
                f"The allocator held nothing at {moment.name(view.subject)}. Move the cursor."
            )
        for pool in set(layout.segments["pool"].tolist()):
            view.subject.run.text(pool)  # so that the UI thread finds it cached
        picture = Picture(view.subject.run, moment, layout, _colouring(view, layout, *self._options, start))
        return picture, _caption(view, moment, layout)

    def present(self, data: tuple[Picture, str]) -> None:
        self.colour.setItemText(0, "by guessed category" if data[0].layout.guessed else "by category")
        self.view.present(data[0])
        self.caption.say(data[1])

    def _measure(self, view: View) -> tuple[Fragmentation, Moment] | None:
        if not self.session.jobs.rested():
            return None
        moment = moment_at(view)
        return fragmentation(view.subject.run, view.subject.index, layout_at(view.subject, moment)), moment

    def _present_measures(self, data: tuple[Fragmentation, Moment] | None) -> None:
        if data is not None:
            cpu = self.state.view.subject.device == "cpu"
            self.histogram.present(data[0], cpu)
            self.pins.setVisible(not cpu)
            self.pins.fill(_pin_rows(data[0].pins, data[1]), "No small block pins a large segment.")
