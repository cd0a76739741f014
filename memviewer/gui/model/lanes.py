"""Which lanes a view has, and their curves."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from memviewer.analysis.allocator.fragmentation import Cache, cache_of, trend
from memviewer.common.palette import cycle
from memviewer.gui.model.curves import NO_POINTS, Curve, Lane, Points, Reader
from memviewer.gui.model.layouts import layout_at, moment_at
from memviewer.gui.model.stacks import device_lane
from memviewer.gui.model.state import View
from memviewer.gui.model.subject import Subject
from memviewer.store.core.tables import Rows

_MEASURES = {"Stranded": "warning", "Reusable": "free", "Largest free block": "accent"}
_MOST_METRICS = 12
_MOST_OVERLAID = 11


def read_lanes(view: View, between: tuple[float, float] | None, points: int) -> list[Lane]:
    subject, reader = view.subject, Reader(view.subject, view.axis, between, points)
    lanes = [device_lane(reader)]
    if view.axis != "event":
        lanes += [_host(reader), _autograd(reader), _duration(reader)]
        lanes += [_metric(reader, name) for name in subject.metrics[:_MOST_METRICS]]
        if view.holder is not None:
            lanes.insert(0, _holder(reader, view.holder))
    others = [one for one in view.others[:_MOST_OVERLAID] if view.axis in one.offered_axes]
    for number, other in enumerate(others):
        colour = cycle(number + 4)
        for lane in lanes:
            line = _counterpart(replace(reader, subject=other), lane.key, view.holder)
            if line is not None:
                lane.curves.append(
                    replace(
                        line,
                        label=other.run.name,
                        colour=colour,
                        style="dashed",
                        term=line.term or line.label,
                    )
                )
    return [lane.tidied() for lane in lanes]


def _counterpart(reader: Reader, key: str, holder: str | None) -> Curve | None:
    """The one curve that stands for another run in a lane."""
    if key == "device":
        layers = [c for c in device_lane(reader).curves if c.style == "layer" and c.colour == "used"]
        return replace(layers[-1], term="allocated") if layers else None
    if key == "holder":
        return _holder(reader, holder or "").curves[0]
    if key.startswith("metric "):
        return _metric(reader, key.removeprefix("metric ")).curves[0]
    if key == "autograd":
        return _autograd(reader).curves[-1]
    return (_host if key == "host" else _duration)(reader).curves[0]


def _resident(reader: Reader) -> Points:
    inside = reader.column("steps", "rss")
    return inside if len(inside.x) > 1 else reader.column("watch", "rss")


def _host(reader: Reader) -> Lane:
    subject = reader.subject
    limit = subject.whole("watch", "limit_bytes").high[-1:]
    resident, forked = _resident(reader), subject.process.start == "fork"
    heap, tensors = reader.column("steps", "heap_bytes"), reader.column("steps", "tensor_bytes")
    if len(tensors.x):
        heap = Points(heap.x, *(np.maximum(values, tensors.at(heap.x)) for values in heap[1:]))
    curves = [
        Curve("RSS", "text", resident),
        Curve(
            "Private",
            "accent",
            reader.column("watch", "private_bytes") if forked or not len(heap.x) else NO_POINTS,
        ),
        Curve("Tensors", "used", tensors, "layer"),
        Curve("Native" if len(tensors.x) else "Malloc", "outside", heap, "layer"),
        Curve("Python", "python", reader.sampled(*subject.kept("python", lambda: _python_bytes(subject)))),
        Curve("Pinned", "pools", reader.column("pinned_steps", "reserved_bytes")),
        Curve("Limit", "leak", Points.of([0], limit) if len(limit) else NO_POINTS, "limit"),
    ]
    return Lane("host", "Host", curves, "No reading of this process's memory yet.")


def _python_bytes(subject: Subject) -> tuple[Rows, Rows]:
    """The deep samples, and the bytes of each."""
    rows = _holders(subject)
    roots = rows["parent"] < 0
    samples, which = np.unique(rows["sample"][roots], return_inverse=True)
    return samples, np.bincount(which, np.maximum(rows["python_bytes"][roots], 0), len(samples))


def _holders(subject: Subject) -> Rows:
    return subject.kept("holders", lambda: subject.run.table("holders", subject.index))


def _autograd(reader: Reader) -> Lane:
    subject = reader.subject
    backward = subject.triggered("backward")
    on_trend, peaks = subject.samples[~backward], subject.samples[backward]
    if (
        len(on_trend) > 1
        and subject.triggered("exit")[~backward][-1]
        and on_trend["nodes"][-1] < on_trend["nodes"][-2]
    ):
        on_trend = on_trend[:-1]  # the program had returned from its loop, which says nothing of the trend
    curves = [
        Curve("Saved", "activation", reader.sampled(on_trend["sample"], on_trend["saved_bytes"]), "samples"),
        Curve(
            "Before backward",
            "activation",
            reader.sampled(peaks["sample"], peaks["saved_bytes"]),
            "dots",
            term="saved",
        ),
        Curve("Nodes", "accent", reader.sampled(on_trend["sample"], on_trend["nodes"]), "samples", "count"),
    ]
    return Lane(
        "autograd", "Autograd", curves, "Graphs are counted at deep samples, and this process has none."
    )


def _duration(reader: Reader) -> Lane:
    points = reader.column("steps", "duration")
    if reader.axis == "time" and len(points.x) > 1:
        # Along time a step is as wide as it took, and its row comes at its end.
        starts = np.maximum(points.x - points.low, np.append(0, points.x[:-1]) + 1e-9)
        x = np.column_stack([np.minimum(starts, points.x), points.x]).ravel()
        points = Points(x, np.repeat(points.low, 2), np.repeat(points.high, 2))
    curve = Curve("Duration", "muted", points, unit="seconds")
    reason = "No steps were seen. Recorder.step() marks them where they cannot be detected."
    return Lane("duration", "Step time", [curve], reason, 1)


def _metric(reader: Reader, name: str) -> Lane:
    points = reader.column("metrics", "value", name)
    colour = cycle(reader.subject.metrics.index(name)) if name in reader.subject.metrics else "text"
    curve = Curve("Value", colour, points.take(np.isfinite(points.low + points.high)), unit="number")
    return Lane(f"metric {name}", name, [curve], "It has no finite value.", 1)


def _holder(reader: Reader, path: str) -> Lane:
    subject, everyone = reader.subject, _holders(reader.subject)

    def matching() -> Rows:
        numbers = [number for number in np.unique(everyone["path"]) if subject.run.text(number) == path]
        return everyone.compress(np.isin(everyone["path"], numbers))

    rows = subject.kept(("holder", path), matching)
    # A complete search that does not list the path found next to nothing there.
    looked = subject.samples[(subject.samples["complete"] > 0) & subject.triggered("step", "timer", "manual")]
    absent = np.setdiff1d(looked["sample"], rows["sample"])
    backward = np.isin(rows["sample"], subject.samples["sample"][subject.triggered("backward")])
    on_trend, peaks = rows[~backward], rows[backward]
    line = reader.sampled(
        np.append(on_trend["sample"], absent), np.append(on_trend["retained_bytes"], 0 * absent)
    )
    curves = [
        Curve("Retained", "leak", line, "samples"),
        Curve(
            "Before backward",
            "leak",
            reader.sampled(peaks["sample"], peaks["retained_bytes"]),
            "dots",
            term="retained",
        ),
    ]
    return Lane("holder", path, curves, "No deep sample of this process has that holder.")


def fragmentation_lane(view: View) -> Lane | None:
    """The lane of cached bytes. It is slow, since it rebuilds the allocator's state at many moments."""
    subject, allocator = view.subject, view.subject.allocator
    if allocator is None or subject.device == "cpu":
        return None
    costly = len(allocator.samples) < 2 and allocator.trace is not None and allocator.trace.length > 200_000
    points = subject.kept("trend", lambda: trend(allocator, 12 if costly else 64))
    if len(points) < 2:
        return None
    if points[0].event is None:
        x = np.array([subject.sample_place(point.sample or 0, view.axis) for point in points], float)
    else:
        x = subject.axes.convert([point.event for point in points], "event", view.axis)
    known = np.isfinite(x)
    columns = np.array([_measures(point.cache, point.largest_free_block_bytes) for point in points]).T
    curves = [
        Curve(name, colour, Points.of(x[known], values[known]), "samples")
        for (name, colour), values in zip(_MEASURES.items(), columns, strict=True)
    ]
    return Lane("fragmentation", "Fragmentation", curves, weight=1, erratic=True).tidied()


def fragmentation_now(view: View) -> dict[str, tuple[float, bool]]:
    """That lane's values at the cursor."""
    state = layout_at(view.subject, moment_at(view))
    values = _measures(cache_of(state), state.largest_free_block_bytes)
    return {name: (value, True) for name, value in zip(_MEASURES, values, strict=True)}


def _measures(cache: Cache, largest: int) -> tuple[int, int, int]:
    return cache.stranded, cache.releasable, largest


def headline(reader: Reader) -> Points:
    """The one measure of the subject's memory: for the overview, and to find the peak."""
    subject = reader.subject
    if reader.axis == "event":
        return next((curve.points for curve in device_lane(reader).curves), NO_POINTS)
    table, key = ("steps", None) if subject.device == "cpu" else ("device_steps", subject.device)
    names = ("tensor_peak_bytes", "tensor_bytes") if key is None else ("peak_bytes", "allocated_bytes")
    return next(
        (points for name in names if len((points := reader.column(table, name, key)).x)), _resident(reader)
    )


def find_peak(view: View) -> float | None:
    """The position of the peak, found by zooming in on the highest point until it is a single row."""
    between, x = None, None
    for _ in range(4):
        points = headline(Reader(view.subject, view.axis, between))
        if between is not None:
            points = points.take((points.x >= between[0]) & (points.x <= between[1]))
        if not len(points.x):
            break
        top = int(points.high.argmax())
        x = float(points.x[top])
        between = (x, float(points.x[top + 1]) if top + 1 < len(points.x) else (between or view.extent)[1])
    return x
