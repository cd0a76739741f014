"""A retained autograd graph, with all nodes of one type folded into one box."""

from __future__ import annotations

import re
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QFontMetricsF, QPainter, QPainterPath, QPen, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QGraphicsScene, QGraphicsView

from memviewer.analysis.common.holder_tree import holder_tree, walk
from memviewer.common.errors import MemviewerError
from memviewer.common.units import counted, format_bytes
from memviewer.gui.core.session import OpenRuns
from memviewer.gui.core.theme import font, paint
from memviewer.gui.model.layouts import no_samples
from memviewer.gui.model.picks import HolderPick
from memviewer.gui.model.state import View
from memviewer.gui.model.text import exact_bytes, literal, tooltip
from memviewer.gui.widgets.controls import Choice
from memviewer.gui.widgets.panel import Panel
from memviewer.store.core.holder_paths import lies_under

_BOX = QRectF(0, 0, 112, 42)
_PITCH = QPointF(144, 58)
_SMALLEST_SCALE = 0.75
_MOST_TYPES = 300


class NodeBox(NamedTuple):
    type: str
    number: int
    saved: int
    depth: int


class Graph(NamedTuple):
    holders: list[str]
    """All that hold a graph, largest first."""
    holder: str
    nodes: list[NodeBox]
    edges: list[tuple[str, str, int]]
    total: int
    """Nodes under the holder, walked or not."""


def _graph(view: View) -> Graph:
    subject, run, sample = view.subject, view.subject.run, view.deep_sample
    if sample is None or run.kind == "snapshot":
        raise MemviewerError(no_samples(subject))
    nodes = run.sample_rows("graph_nodes", subject.index, sample)
    numbers = set(nodes["holder"].tolist())
    holders = [one for one in walk(holder_tree(run, subject.index, sample)) if one.row["holder"] in numbers]
    if not holders:
        raise MemviewerError(
            f"No name holds an autograd graph at {subject.sample_name(sample)}. Between steps, that is as it "
            "should be. The keys , and . go to other deep samples, such as those just before backward."
        )
    holders.sort(key=lambda holder: -holder.retained)
    wanted = view.holder or ""
    holder = min(
        holders,
        key=lambda h: (h.path != wanted, not lies_under(h.path, wanted), not lies_under(wanted, h.path)),
    )
    edges = run.sample_rows("graph_edges", subject.index, sample)
    nodes, edges = (rows[rows["holder"] == holder.row["holder"]] for rows in (nodes, edges))
    return Graph(
        [one.path for one in holders],
        holder.path,
        [
            NodeBox(run.text(kind), *rest)
            for kind, *rest in nodes[["type", "count", "saved_bytes", "depth"]].tolist()
        ],
        [(run.text(a), run.text(b), n) for a, b, n in edges[["source", "target", "count"]].tolist()],
        int(holder.row["nodes"]),
    )


def _places(graph: Graph) -> dict[str, QPointF]:
    """A column for each depth, with each box level with what leads to it."""
    nodes = sorted(graph.nodes, key=lambda node: -node.saved)[:_MOST_TYPES]
    places: dict[str, QPointF] = {}
    for column, depth in enumerate(sorted({node.depth for node in nodes})):
        level = {}
        for node in nodes:
            if node.depth == depth:
                before = [places[a].y() for a, b, _ in graph.edges if b == node.type and a in places]
                level[node.type] = sum(before) / max(len(before), 1)
        for row, kind in enumerate(sorted(level, key=level.__getitem__)):
            places[kind] = QPointF(column * _PITCH.x(), (row - (len(level) - 1) / 2) * _PITCH.y())
    return places


class GraphView(QGraphicsView):
    def __init__(self) -> None:
        super().__init__()
        self.setScene(QGraphicsScene(self))
        self.setAccessibleName("Retained graph")
        self.setRenderHint(QPainter.RenderHint.Antialiasing)
        self.setDragMode(QGraphicsView.DragMode.ScrollHandDrag)
        self.setTransformationAnchor(QGraphicsView.ViewportAnchor.AnchorUnderMouse)

    def draw(self, graph: Graph, dark: bool) -> None:
        scene, places = self.scene(), _places(graph)
        scene.clear()
        for source, target, _ in graph.edges:
            if source in places and target in places:
                self._edge(places[source], places[target], dark)
        most = max((node.saved for node in graph.nodes), default=0)
        for node in graph.nodes:
            if node.type in places:
                self._box(node, places[node.type], max(node.saved, 0) / max(most, 1), dark)
        scene.setSceneRect(scene.itemsBoundingRect().adjusted(-12, -8, 12, 8))
        self._fit()

    def _edge(self, source: QPointF, target: QPointF, dark: bool) -> None:
        """An edge runs straight to a later column, around to its own, or over the top to an earlier one."""
        one, other = _BOX.translated(source), _BOX.translated(target)
        again = target.x() < source.x() or target == source
        if again:
            start, end = (
                QPointF(one.center().x() + 20, one.top()),
                QPointF(other.center().x() - 20, other.top()),
            )
            leaving = arriving = QPointF(0, -16 - (source.x() - target.x()) / 20)
        elif target.x() == source.x():
            start, end = (
                QPointF(one.right(), one.center().y() + 6),
                QPointF(other.right(), other.center().y() - 6),
            )
            leaving = arriving = QPointF(14 + abs(source.y() - target.y()) / 12, 0)
        else:
            start, end = QPointF(one.right(), one.center().y()), QPointF(other.left(), other.center().y())
            leaving, arriving = QPointF(16, 0), QPointF(-20, 0)
        back = arriving / arriving.manhattanLength() * 6
        across = QPointF(back.y(), back.x()) / 2
        path, ink = QPainterPath(start), paint("accent" if again else "free", dark)
        path.cubicTo(start + leaving, end + arriving, end + back)
        self.scene().addPath(path, QPen(ink, 1, Qt.PenStyle.DashLine if again else Qt.PenStyle.SolidLine))
        self.scene().addPolygon([end, end + back + across, end + back - across], QPen(Qt.PenStyle.NoPen), ink)

    def _box(self, node: NodeBox, place: QPointF, share: float, dark: bool) -> None:
        outline = QPainterPath()
        outline.addRoundedRect(_BOX.translated(place), 5, 5)
        self.scene().addPath(outline, QPen(Qt.PenStyle.NoPen), paint("raised", dark))
        ink, fill = (
            paint("activation" if share else "free", dark),
            paint("activation", dark, int(share and 30 + 110 * share)),
        )
        box = self.scene().addPath(outline, QPen(ink), fill)
        saved = exact_bytes(node.saved) if node.saved >= 0 else "unknown"
        box.setToolTip(tooltip(node.type, counted(node.number, "node"), f"Saved for backward: {saved}"))
        name = re.sub(r"^torch::autograd::|Backward\d*$", "", literal(node.type))
        figures = f"\u00d7{node.number:,}" + f"  {format_bytes(node.saved)}" * (node.saved > 0)
        for text, face, y in ((name, font(0.92, bold=True), 6), (figures, font(0.88), 22)):
            metrics = QFontMetricsF(face)
            item = self.scene().addSimpleText(
                metrics.elidedText(text, Qt.TextElideMode.ElideRight, _BOX.width() - 6), face
            )
            item.setBrush(paint("text", dark))
            item.setPos(place + QPointF((_BOX.width() - item.boundingRect().width()) / 2, y))

    def _fit(self) -> None:
        whole = self.sceneRect()
        if not whole.isEmpty():
            scale = min((self.width() - 12) / whole.width(), (self.height() - 12) / whole.height(), 1.15)
            self.resetTransform()
            self.scale(*[max(scale, _SMALLEST_SCALE)] * 2)
            self.centerOn(whole.left(), whole.center().y())

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if abs(event.size().width() - event.oldSize().width()) > 20:
            self._fit()

    def wheelEvent(self, event: QWheelEvent) -> None:
        now = self.transform().m11()
        self.scale(*[min(max(now * 1.2 ** (event.angleDelta().y() / 120), 0.15), 3) / now] * 2)


class GraphsPanel(Panel[Graph]):
    def __init__(self, session: OpenRuns) -> None:
        self.drawing = GraphView()
        super().__init__(session, self.drawing)
        self.holder = Choice(
            "Whose graph to draw", lambda path: self.state.go(holder=path, pick=HolderPick(path))
        )
        self.bar.lead(self.holder)

    def inputs(self, view: View) -> object:
        return view.subject.key, view.deep_sample, view.holder, view.dark

    def load(self, view: View) -> Graph:
        return _graph(view)

    def present(self, data: Graph) -> None:
        self.holder.offer([(path, path) for path in data.holders], data.holder)
        walked, saved = sum(n.number for n in data.nodes), sum(max(n.saved, 0) for n in data.nodes)
        part = f" walked, of {data.total:,}," if data.total > walked else ""
        self.caption.say(
            f"{counted(walked, 'node')}{part} saving {format_bytes(saved)}. "
            "A box is a type; arrows point to inputs."
        )
        self.drawing.draw(data, self.state.view.dark)
