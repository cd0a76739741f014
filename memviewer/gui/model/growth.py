"""The finding in the verdict as a chart. Its rows, in `holders`, are made of the same shares."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from memviewer.analysis.common.finding import Finding, Kind, Share
from memviewer.gui.model.axes import Axis, Floats
from memviewer.gui.model.curves import Curve, Lane, Points
from memviewer.gui.model.state import View
from memviewer.gui.model.subject import Subject
from memviewer.gui.model.text import shortened
from memviewer.store.core.holder_paths import variable_name

_LONGEST_NAME = 60
_UNHELD = {Kind.COPY_ON_WRITE: "Copied pages", Kind.REFERENCE_CYCLE: "Garbage"}
CONTENT_LABELS = {
    "tensor_bytes": ("Tensors", "used"),
    "python_bytes": ("Python objects", "teal"),
    "saved_bytes": ("Saved for backward", "activation"),
    "node_bytes": ("Autograd nodes", "rose"),
}
"""In the order of a share's `contents`, with the label and colour of each."""


def shares_in(view: View) -> tuple[Share, ...]:
    finding = view.finding
    return (
        finding.shares if finding and finding.process == view.subject.index and view.axis != "event" else ()
    )


def holders_of(finding: Finding) -> list[str]:
    return [share.holder for share in finding.shares if share.holder]


def holders_name(finding: Finding) -> str:
    """As `agent.saved_actions and 2 more`. Empty where no holder was found."""
    paths = holders_of(finding)
    name = shortened(variable_name(paths[0]), _LONGEST_NAME, len) if paths else ""
    return name + f" and {len(paths) - 1:,} more" * (len(paths) > 1)


def unheld_label(finding: Finding) -> str:
    """For the share that only the counters show."""
    return _UNHELD.get(finding.kind, "No holder found")


def _places(subject: Subject, axis: Axis, share: Share, x: Floats) -> Floats:
    if share.by_step:
        return subject.axes.convert(x, "step", axis)
    return subject.axes.convert(x - subject.axes.origin, "time", axis)


def size_at(view: View, share: Share, x: Floats, sizes: Floats | None = None) -> Floats:
    own = _places(view.subject, view.axis, share, share.x)
    return np.interp(x, own, share.sizes if sizes is None else sizes, left=0)


def total_of(view: View, shares: Sequence[Share]) -> Points:
    x = np.unique(np.concatenate([_places(view.subject, view.axis, share, share.x) for share in shares]))
    return Points.of(x, sum(size_at(view, share, x) for share in shares))


def place_of_figure(view: View, finding: Finding) -> float:
    """Where the chart has the size that the finding states."""
    total = total_of(view, finding.shares).take(slice(None, None, -1))
    return float(total.x[np.abs(total.high - (finding.bytes or 0)).round().argmin()])


def growth_lane(view: View) -> Lane:
    shares, finding = shares_in(view), view.finding
    assert finding is not None
    total = total_of(view, shares)
    sampled = total.x if holders_of(finding) else None
    curves, top = [Curve("In all", "text", total, "total", known=sampled)], np.zeros(len(total.x))
    for number, (label, colour) in enumerate(CONTENT_LABELS.values()):
        top = top + sum(size_at(view, s, total.x, s.contents[number]) for s in shares if s.holder)
        curves.append(Curve(label, colour, Points.of(total.x, np.minimum(top, total.high)), "layer"))
    if not holders_of(finding):
        curves.append(Curve(unheld_label(finding), "outside", total, "layer"))
    for share in shares:
        if share.counter is not None:
            x, sizes = share.counter
            points = Points.of(_places(view.subject, view.axis, share, x), sizes)
            curves.append(Curve("Measured in its pool", "accent", points))
    if name := holders_name(finding):
        return Lane("growth", name, curves, ending="no later sample of it")
    return Lane("growth", "Growth in the counters", curves)
