"""What the memory is, where nothing leaks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from memviewer.analysis.common.finding import CATEGORY_WORDS, Finding, Kind, Severity
from memviewer.common.units import format_bytes
from memviewer.store.allocator import allocator_of
from memviewer.store.core.holder_paths import shortened
from memviewer.store.core.run import Process, Run
from memviewer.store.core.tables import Rows
from recorder.format.objects import CATEGORIES

_UNSAMPLED = "temporaries between samples"
_WORKSPACES = "blocks with no tensor, such as cuBLAS workspaces"
_FIRST_LOOP_STEP = 2
"""The row of step 1 also covers all that came before the loop."""
_MINOR_DEVICE = 0.1
"""A device that holds less than this part of what the fullest one holds gets no note."""
_MOST_MODULES = 4
_SMALLEST = 64 << 10


def breakdowns(run: Run, processes: list[Process]) -> Iterator[Finding]:
    """For each kind of device, the peak of the process that has most there."""
    usage = run.table("usage")
    usage = usage[np.isin(usage["process"], [process.index for process in processes])]
    totals = np.sum([np.maximum(usage[category], 0) for category in CATEGORIES], axis=0)
    kinds = np.array([run.text(device).partition(":")[0] for device in usage["device"]])
    in_loop = usage["step"] >= _FIRST_LOOP_STEP
    for kind in sorted(set(kinds), key=lambda kind: kind == "cpu"):
        # A model that is built on the CPU and then moved to a GPU only passes through.
        whole_run = kind != "cpu" or len(set(kinds)) == 1
        counts = (kinds == kind) & (in_loop | whole_run)
        top = usage[np.where(counts, totals, -1).argmax()]
        own = counts & (usage["process"] == top["process"]) & (usage["device"] == top["device"])
        if totals[own].max(initial=0) >= max(_SMALLEST, _MINOR_DEVICE * totals.max()):
            yield _breakdown(run, usage[own], top, whole_run)


def _workspaces(run: Run, usage: Rows) -> int:
    """Bytes that the allocator counts between steps, and that no tensor ever explains."""
    process, device = int(usage["process"][0]), run.text(usage["device"][0])
    allocator = allocator_of(run, process, device)
    samples = run.table("samples", process)
    between_steps = [run.text(trigger) == "step" for trigger in samples["trigger"]]
    whole = samples["sample"][(samples["complete"] == 1) & between_steps]
    if allocator is None or device == "cpu":
        return 0
    rows = usage[np.isin(usage["sample"], whole) & np.isin(usage["sample"], allocator.samples)][-3:]
    gaps = [
        allocator.at_sample(int(row["sample"])).allocated_bytes - sum(int(row[name]) for name in CATEGORIES)
        for row in rows
    ]
    return max(min(gaps, default=0), 0)


def _breakdown(run: Run, usage: Rows, top: np.void, whole_run: bool) -> Finding:
    process, device = int(top["process"]), run.text(top["device"])
    sizes = {label: max(int(top[name]), 0) for name, label in zip(CATEGORIES, CATEGORY_WORDS, strict=True)}
    between = None if whole_run else (_FIRST_LOOP_STEP, np.inf)
    peaks = (
        run.series("steps", "tensor_peak_bytes", process, between=between, points=64)
        if device == "cpu"
        else run.series("device_steps", "peak_bytes", process, device, points=64)
    )
    peak = max(int(peaks.high.max(initial=0)), sum(sizes.values()))
    # The peak lies above the fullest sample. What other samples saw is added where that gap has room for it.
    sizes[_WORKSPACES] = min(_workspaces(run, usage), peak - sum(sizes.values()))
    for name, label in zip(CATEGORIES[:4], CATEGORY_WORDS, strict=False):
        if usage[name].max() - sizes[label] <= peak - sum(sizes.values()):
            sizes[label] = max(int(usage[name].max()), 0)
    sizes[_UNSAMPLED] = peak - sum(sizes.values())
    fixed, activations, other = sum(list(sizes.values())[:3]), sizes["activations"], sizes["other tensors"]
    where = f"of the {format_bytes(peak)} peak of tensors on {device}"
    holder = None
    if 2 * fixed >= peak and fixed >= activations:
        parts = [label for label in CATEGORY_WORDS[:3] if sizes[label]]
        named = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1]))).capitalize()
        kind, title = Kind.FIXED_COST, f"{named} take {fixed / peak:.0%} {where}"
        summary = (
            f"{named} take {format_bytes(fixed)} whatever the batch size, so a smaller batch won't help much."
        )
        fix = "To need less: a smaller model or half precision" + (
            ", fewer trained layers, or an optimizer with less state." if sizes["optimizer state"] else "."
        )
    elif other > max(activations, sizes[_UNSAMPLED]):
        holder = _largest_holder(run, top)
        kind, title = Kind.BOUNDED, f"Stored tensors take {other / peak:.0%} {where}"
        summary = f"{format_bytes(other)} is in tensors that are not the model's, such as data and buffers."
        fix = None
    else:
        kind, title = (
            Kind.PERIODIC,
            f"Activations and temporaries take {(activations + sizes[_UNSAMPLED]) / peak:.0%} {where}",
        )
        summary = "They are made and released within each step, and grow with the batch size."
        fix = (
            "To need less: a smaller batch with gradient accumulation, autocast or activation checkpointing."
        )
    return Finding(
        Severity.NOTE,
        kind,
        summary,
        fix,
        title=title,
        process=process,
        device=device,
        holder=holder,
        bytes=peak,
        estimated=bool(usage["estimated"].max() == 1),
        step=int(top["step"]),
        time=float(top["time"]),
        sample=int(top["sample"]),
        figures=(*((label, size) for label, size in sizes.items() if size), *_modules(run, usage)),
    )


def _largest_holder(run: Run, usage: np.void) -> str | None:
    """The deepest path that still holds most of the other tensors."""
    rows = run.sample_rows("holders", int(usage["process"]), int(usage["sample"]))
    rows = rows[(2 * rows["tensor_bytes"] > usage["other"]) & (rows["tensor_bytes"] < 1.1 * usage["other"])]
    return shortened(run.text(rows["path"][-1])) if len(rows) else None


def _modules(run: Run, usage: Rows) -> list[tuple[str, int]]:
    row = usage[(usage["parameter"] + usage["gradient"] + usage["optimizer"]).argmax()]
    storages = run.sample_rows("storages", int(row["process"]), int(row["sample"]))
    sizes: Counter[str] = Counter()
    for module, size in storages[storages["device"] == row["device"]][["module", "bytes"]].tolist():
        if module:
            sizes[run.text(module)] += size
    return [(f"of these, {name}", size) for name, size in sizes.most_common(_MOST_MODULES) if len(sizes) > 1]
