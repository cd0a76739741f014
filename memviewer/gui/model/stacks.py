"""The stacked lane of a device: tensors by category, and on a GPU the rest of its ledger."""

from __future__ import annotations

import numpy as np

from memviewer.analysis.allocator.facts import device_facts
from memviewer.analysis.allocator.ledger import LedgerSeries, device_total, ledger_series
from memviewer.analysis.common.trend_samples import trend_samples
from memviewer.gui.model.axes import Floats
from memviewer.gui.model.curves import NO_POINTS, Curve, Lane, Points, Reader, spliced
from memviewer.gui.model.layouts import NO_HISTORY, no_samples
from memviewer.gui.model.subject import WHOLE_POINTS, Subject
from memviewer.store.allocator import EventSeries
from memviewer.store.core.run import Series
from recorder.format.objects import CATEGORIES

CATEGORY_LABELS = dict(
    zip(CATEGORIES, ("Parameters", "Gradients", "Optimizer", "Activations", "Other"), strict=True)
)
LEDGER_PARTS = {
    "requested": ("Requested", "used"),
    "rounding": ("Rounding", "rounding"),
    "private": ("Private pools", "pools"),
    "stranded": ("Stranded", "stranded"),
    "cached": ("Reusable", "cached"),
    "outside": ("Outside", "outside"),
    "others": ("Others and driver", "foreign"),
    "unsplit": ("Not PyTorch's", "foreign"),
}
"""From the bottom up, with the label and colour of each."""


def device_lane(reader: Reader) -> Lane:
    subject = reader.subject
    if reader.axis == "event":
        return _event_lane(reader)
    if subject.device == "cpu":
        layers = _categories(reader, _between_steps(reader, reader.column("steps", "tensor_bytes")))
        curves = [
            *layers,
            Curve("Peak", "text", of_steps(reader, reader.column("steps", "tensor_peak_bytes"))),
        ]
        return Lane("device", "CPU tensors", curves, no_samples(subject), 3)
    tops, capacity = _ledger(reader)
    tops = {part: _between_steps(reader, points) for part, points in tops.items()}
    layers = _categories(reader, tops.pop("requested"))
    # With expandable segments, among others, the counters do not tell what is stranded.
    split = (subject.whole("device_steps", "stranded_bytes", subject.device).high >= 0).any()
    names = LEDGER_PARTS if split else LEDGER_PARTS | {"cached": ("Cached", "cached")}
    layers += [Curve(*names[part], points, "layer") for part, points in tops.items()]
    bounded = reader.subject.whole("device_steps", "peak_exact", subject.device).low.min(initial=1) == 0
    peak = of_steps(reader, reader.column("device_steps", "peak_bytes", subject.device))
    curves = [*layers, Curve("Peak, at least" if bounded else "Peak", "text", peak, term="peak")]
    if not len(peak.x) and not any(len(layer.points.x) for layer in layers):
        curves = [
            Curve(
                "This process", "used", reader.column("gpu_watch", "process_bytes", subject.device), "layer"
            )
        ]
    return Lane(
        "device",
        subject.device,
        [*curves, capacity_of(subject, capacity)],
        "No reading of this device yet.",
        3,
    )


def _between_steps(reader: Reader, points: Points) -> Points:
    """Along steps, without what a timer read inside one that has ended since, which would be a spike."""
    if reader.axis != "step":
        return points
    return points.take((points.x % 1 == 0) | (points.x > reader.subject.process.steps))


def of_steps(reader: Reader, peaks: Points) -> Points:
    """Along steps, one peak for each, where a timer's readings have cut it into several."""
    if reader.axis != "step" or not len(peaks.x):
        return peaks
    x = np.where(peaks.x > reader.subject.process.steps, peaks.x, np.ceil(peaks.x))
    starts = np.flatnonzero(np.diff(x, prepend=-1))
    return Points(x[starts], *(np.maximum.reduceat(values, starts) for values in (peaks.low, peaks.high)))


def capacity_of(subject: Subject, seen: Floats | None = None) -> Curve:
    known = [] if seen is None else seen[np.isfinite(seen)][-1:].tolist()
    watched = subject.whole("gpu_watch", "total_bytes", subject.device).high.max(initial=0)
    size = known[0] if known else device_total(*subject.key) or device_facts(*subject.key).capacity or watched
    return Curve("Capacity", "leak", Points.of([0], [size]) if size else NO_POINTS, "limit")


def _ledger(reader: Reader) -> tuple[dict[str, Points], Floats]:
    """The top of each part, and the capacity."""
    subject = reader.subject

    def tops(series: LedgerSeries) -> list[Points]:
        x = reader.place(Series(series.step, series.time, series.time, series.time)).x
        sums = np.cumsum([np.nan_to_num(series.parts[part]) for part in LEDGER_PARTS], axis=0)
        return [Points(x, top, top) for top in sums]

    whole = subject.kept("ledger", lambda: ledger_series(*subject.key, points=WHOLE_POINTS))
    parts = tops(whole)
    if reader.between is not None and len(whole.step) > WHOLE_POINTS / 8:
        parts = list(map(spliced, parts, tops(ledger_series(*subject.key, **reader.window))))
    return dict(zip(LEDGER_PARTS, parts, strict=True)), whole.capacity


def _categories(reader: Reader, total: Points) -> list[Curve]:
    """`total` is known at every step, and its categories only at deep samples.

    Samples from within a step are left out, since looking must not change the curve, unless the run ended
    there. The layers include what samples found and `total` lacks, such as weights mapped from a file.
    """
    subject = reader.subject
    usage = subject.usage[[subject.run.text(device) == subject.device for device in subject.usage["device"]]]
    sums = np.cumsum([np.maximum(usage[category], 0) for category in CATEGORIES], axis=0)
    fatal = subject.triggered("oom") & (subject.samples["step"] >= subject.process.steps)
    between_steps = np.isin(usage["sample"], subject.samples["sample"][subject.triggered("step") | fatal])
    at_exit = np.isin(usage["sample"], subject.samples["sample"][subject.triggered("exit")])
    before_backward = np.isin(usage["sample"], subject.samples["sample"][subject.triggered("backward")])
    on_trend = trend_samples(between_steps, at_exit, sums[-1]) & ~before_backward
    base = [reader.sampled(usage["sample"][on_trend], top[on_trend]) for top in sums]
    if not len(known := base[0].x):
        return [Curve("Allocated", "used", total, "layer")]
    x = np.unique(np.concatenate([total.x, known]))
    tops = [points.at(x) for points in base]
    low = high = tops[-1]
    if len(total.x):
        exact = np.interp(base[0].x, total.x, total.high - total.low) == 0
        missing = np.maximum(base[-1].high - total.at(base[0].x), 0) * (subject.device == "cpu")
        offset = Points.of(base[0].x, missing if exact.all() else np.minimum.accumulate(missing))
        low, high = (np.interp(x, total.x, values) + offset.at(x) for values in (total.low, total.high))
        tops = [np.minimum(top, high) for top in tops]
    at = np.searchsorted(x, known)
    for top, sampled in zip(tops, base, strict=True):
        top[at] = sampled.high
    low[at], high[at] = np.maximum(low[at], base[-1].high), np.maximum(high[at], base[-1].high)
    layers = [
        Curve(CATEGORY_LABELS[category], category, Points(x, top, top), "layer", known=known)
        for category, top in zip(CATEGORIES, tops, strict=True)
    ]
    return [*layers, Curve("Unclassified", "used", Points(x, low, high), "layer", known=known)]


def _event_lane(reader: Reader) -> Lane:
    subject, trace = reader.subject, reader.subject.trace
    if trace is None:
        return Lane("device", subject.device, empty=NO_HISTORY)

    def curves(series: EventSeries) -> list[Points]:
        x, *values = (np.asarray(column, float) for column in (series.event, *series[3:7]))
        return [Points(x, values[0], values[1]), Points(x, values[2], values[3])]

    parts = curves(subject.kept("events", lambda: trace.series(points=WHOLE_POINTS)))
    if reader.between is not None:
        fine = trace.series(int(reader.between[0]), int(reader.between[1]) + 2, reader.points)
        parts = list(map(spliced, parts, curves(fine)))
    layers = [Curve("Allocated", "used", parts[0], "layer")]
    if subject.device != "cpu":
        layers += [
            Curve("Cached", "cached", parts[1], "layer"),
            Curve("Reserved", "muted", parts[1]),
            capacity_of(subject),
        ]
    return Lane("device", subject.device, layers, weight=3, held=True)
