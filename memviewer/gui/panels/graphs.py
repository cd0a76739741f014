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
from memviewer.gui.model.graph_layout import lay_out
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
    wanted = view.holder or (view.finding and view.finding.holder) or ""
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


class GraphView(QGraphicsView):
    def __init__(self) -> None:
        super().__init__()
        self.boxes = lay_out([], [])
        self.setScene(QGraphicsScene(self))
        self.setAccessibleName("Retained graph")
        self.setRenderHint(QPainter.RenderHint.Antialiasing)
        self.setDragMode(QGraphicsView.DragMode.ScrollHandDrag)
        self.setTransformationAnchor(QGraphicsView.ViewportAnchor.AnchorUnderMouse)

    def draw(self, graph: Graph, dark: bool) -> None:
        scene, nodes = self.scene(), sorted(graph.nodes, key=lambda node: -node.saved)[:_MOST_TYPES]
        by_type = {node.type: node for node in sorted(nodes, key=lambda node: node.depth)}
        self.boxes = lay_out(list(by_type), [(source, target) for source, target, _ in graph.edges])
        places = {box: QPointF(x * _PITCH.x(), y * _PITCH.y()) for box, (x, y) in self.boxes.places.items()}
        scene.clear()
        for source, target in self.boxes.arrows:
            self._arrow(_BOX.translated(places[source]), _BOX.translated(places[target]), dark)
        most = max((node.saved for node in nodes), default=0)
        for box, place in places.items():
            node = by_type[box.type]
            self._box(node, place, None if box.again else max(node.saved, 0) / max(most, 1), dark)
        scene.setSceneRect(scene.itemsBoundingRect().adjusted(-12, -8, 12, 8))
        self._fit()

    def _arrow(self, source: QRectF, target: QRectF, dark: bool) -> None:
        start, end = QPointF(source.right(), source.center().y()), QPointF(target.left(), target.center().y())
        # One that skips a column bends around the boxes in it.
        lift = -_BOX.height() * 0.8 * (end.x() - start.x() > _PITCH.x() and start.y() == end.y())
        path, ink, tip = QPainterPath(start), paint("free", dark), end - QPointF(6, 0)
        path.cubicTo(start + QPointF(16, lift), end + QPointF(-22, lift), tip)
        self.scene().addPath(path, QPen(ink))
        self.scene().addPolygon([end, tip + QPointF(0, 3), tip - QPointF(0, 3)], QPen(Qt.PenStyle.NoPen), ink)

    def _box(self, node: NodeBox, place: QPointF, share: float | None, dark: bool) -> None:
        """`share` is of the most that a type saves, or None for a box that stands for a repeat."""
        outline = QPainterPath()
        outline.addRoundedRect(_BOX.translated(place), 5, 5)
        self.scene().addPath(
            outline, QPen(Qt.PenStyle.NoPen), paint("base" if share is None else "raised", dark)
        )
        pen = QPen(paint("activation" if share else "free", dark))
        pen.setStyle(Qt.PenStyle.DashLine if share is None else Qt.PenStyle.SolidLine)
        box = self.scene().addPath(
            outline, pen, paint("activation", dark, int(30 + 110 * share) if share else 0)
        )
        saved = exact_bytes(node.saved) if node.saved >= 0 else "unknown"
        name = re.sub(r"^torch::autograd::|Backward\d*$", "", literal(node.type))
        if share is None:
            figures = "and so on"
            box.setToolTip(
                tooltip(node.type, "An earlier layer or step. Its nodes count in the box at the left.")
            )
        else:
            figures = f"\u00d7{node.number:,}" + f"  {format_bytes(node.saved)}" * (node.saved > 0)
            box.setToolTip(tooltip(node.type, counted(node.number, "node"), f"Saved for backward: {saved}"))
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
        return view.subject.key, view.deep_sample, view.holder, view.finding, view.dark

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
