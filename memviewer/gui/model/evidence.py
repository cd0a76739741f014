"""The cursor, range and panel that show the evidence for a finding."""

from __future__ import annotations

import math
from typing import Any

from memviewer.analysis.common.finding import Finding, Kind, Severity
from memviewer.gui.model.state import View

_PANELS = {
    Kind.FRAGMENTATION: "fragmentation",
    Kind.OOM: "fragmentation",
    Kind.FIXED_COST: "flame",
    Kind.CONTENTION: "processes",
    Kind.COPY_ON_WRITE: "processes",
}


def at_moment(view: View, sample: int | None, event: int | None = None) -> dict[str, Any]:
    """The changes that put the cursor on an event, or else on a deep sample."""
    subject, x = view.subject, math.nan
    place = None if sample is None else subject.sample_place(sample, view.axis)
    if event is not None and subject.trace is not None:
        x = float(subject.axes.convert(event, "event", view.axis))
    if math.isnan(x):
        if place is None:
            return {}
        x, event = place, None
    changes: dict[str, Any] = {
        "cursor": x,
        "sample": None if place is None else sample,
        "event": event,
        "span": None,
    }
    if not view.range[0] <= x <= view.range[1]:
        changes["range"] = view.extent
    return {**changes, "following": False}


def evidence_for(finding: Finding, view: View) -> dict[str, Any]:
    """`view` already has the finding's process and device."""
    subject = view.subject
    panel = "leaks" if finding.holder and finding.severity == Severity.LEAK else _PANELS.get(finding.kind)
    if panel is None or (finding.kind == Kind.OOM and subject.device == "cpu"):
        panel = "leaks" if finding.holder else "timeline" if subject.device == "cpu" else "ledger"
    changes = {"pick": finding, "holder": finding.holder, "panel": panel, "range": view.extent, "span": None}
    moment = at_moment(view, finding.sample, finding.event)
    if not moment and (finding.step is not None or finding.time is not None):
        time = math.nan if finding.time is None else finding.time
        x = float(subject.axes.locate(view.axis, finding.step or 0, time))
        if finding.time is None:
            x = float(subject.axes.convert(finding.step, "step", view.axis))
        if not math.isnan(x):
            moment = {"cursor": min(x, view.extent[1]), "sample": None, "event": None, "following": False}
    return {**changes, **moment, "baseline": None}


def resting_place(view: View) -> dict[str, Any]:
    """The cursor for a run with no finding: the last deep sample before the program's locals were gone."""
    subject = view.subject
    if subject.run.kind == "snapshot":
        return {"panel": "fragmentation"}
    if not len(subject.samples):
        return {"panel": "processes"}
    return at_moment(view, subject.nearest_sample(view.axis, view.extent[1], ~subject.triggered("exit")))
