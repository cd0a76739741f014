"""The blocks that are alive at the cursor, in groups of like ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from memviewer.analysis.common.finding import Site
from memviewer.analysis.peak import Category, blocks
from memviewer.analysis.peak.guesses import guessed_blocks
from memviewer.analysis.peak.modules import Modules, spoken
from memviewer.analysis.peak.phases import PHASES
from memviewer.analysis.peak.stacks import StackIndex
from memviewer.analysis.peak.steps import TracedStep
from memviewer.common.errors import MemviewerError
from memviewer.common.units import format_bytes
from memviewer.gui.model.layouts import layout_at, moments, new_blocks, no_samples
from memviewer.gui.model.stacks import CATEGORY_LABELS
from memviewer.gui.model.state import View
from memviewer.reports.peak import COLOURS
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Rows
from recorder.format.objects import CATEGORIES


class Group(NamedTuple):
    bytes: int
    number: int | None
    category: str
    colour: str
    what: str
    stack: int = 0
    module: str = ""
    folded: str = ""
    """The module, or the repeated ones that it is part of, as `blocks.*`."""
    site: Site | None = None


class Instant(NamedTuple):
    groups: list[Group]
    """Largest first. They sum to all that was alive."""
    caption: str


def instant_at(view: View) -> Instant:
    run, step = view.subject.run, view.step
    stacks = view.subject.lasting("stacks", run.tables.length("stacks"), lambda: StackIndex(run))
    if step is None:
        groups, caption = _at_cursor(view, stacks)
    else:
        groups = _of_records(run, step.blocks_at(view.step_cursor), step.modules)
        groups += _unlisted(int(step.totals[view.step_cursor]), groups)
        caption = f"Alive {instant_name(step, view.step_cursor)}"
    # As in the report: a program that is all library gets the library's lines.
    facts = [stacks.facts(group.stack) for group in groups]
    choices = (
        [getattr(one, name) for one in facts] for name in ("user_frame", "outer_frame", "python_frame")
    )
    if frames := next((choice for choice in choices if any(choice)), None):
        groups = [g._replace(site=stacks.site(f) if f else None) for g, f in zip(groups, frames, strict=True)]
    total = format_bytes(sum(group.bytes for group in groups))
    return Instant(sorted(groups, key=lambda group: -group.bytes), f"{caption}: {total}")


def instant_name(step: TracedStep, instant: int) -> str:
    """As `at the step's peak, in backward`."""
    where = {step.peak: "at the step's peak", step.failure: "at the failure"}.get(instant, "at the cursor")
    phase = PHASES[step.phases[instant]]
    return f"{where}, in {phase}" if phase else where


def _unlisted(total: int, groups: list[Group]) -> list[Group]:
    rest = total - sum(group.bytes for group in groups)
    return [Group(rest, None, Category.OTHER.label, "other", "blocks that are not listed")] * (rest > 0)


def _grouped(columns: Sequence[Any], sizes: Any, describe: Callable[..., Group]) -> list[Group]:
    """One for each distinct row of `columns`, which hold integers."""
    if not len(sizes):
        return []
    varying = [column for column in map(np.ascontiguousarray, columns) if column.min() != column.max()]
    order = np.lexsort(varying) if varying else np.arange(len(sizes))
    starts = np.arange(len(sizes)) == 0
    for column in (column[order] for column in varying):
        starts[1:] |= column[1:] != column[:-1]
    firsts = np.flatnonzero(starts)
    totals, counts = np.add.reduceat(sizes[order], firsts), np.diff(firsts, append=len(sizes))
    rows = (values.tolist() for values in (totals, counts, *(column[order[firsts]] for column in columns)))
    return [describe(*row) for row in zip(*rows, strict=True) if row[0]]


def _shape(text: str) -> str:
    return f"[{text.replace('x', ', ')}]" if text else ""


def _of_records(run: Run, live: Rows, modules: Modules | None) -> list[Group]:
    if modules is not None:
        sizes = Counter[Any]()
        for number, size in live[live["category"] == blocks.CATEGORIES.index(Category.PARAMETERS)][
            ["module", "size"]
        ].tolist():
            sizes[modules.find(number)] += size
        modules.learn_repeats(sizes)

    def describe(size: int, count: int, *key: int) -> Group:
        kind, content, shape, operation, number, stack = key
        category, made = blocks.CATEGORIES[kind], run.text(operation).removeprefix("aten::")
        owned = category in (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER)
        words = [_shape(run.text(shape)), str(blocks.CONTENTS[content] or category.label)]
        what = " ".join(filter(None, [*words, f"from {made}" * (bool(made) and not owned)]))
        group = Group(size, count, category.label, COLOURS[category], what, stack)
        if modules is None or (module := modules.find(number)) is None:
            return group
        folded = "".join(modules.pattern(module).partition("*")[:2])
        return group._replace(module=spoken(*module), folded=spoken(module.model, folded))

    columns = ["category", "content", "shape", "operation", "module", "stack"]
    return _grouped([live[name] for name in columns], live["size"], describe)


def _at_cursor(view: View, stacks: StackIndex) -> tuple[list[Group], str]:
    """Outside the traced steps, the allocator's blocks or else the tensors of a deep sample."""
    subject, run = view.subject, view.subject.run
    what = "Alive at {}" if view.span is None else "New in the dragged range and alive at {}"

    def describe(category_of: Callable[[int], str], size: int, count: int, *key: int) -> Group:
        category, (shape, module, stack) = category_of(key[0]), key[1:]
        label, name = CATEGORY_LABELS.get(category, "Unclassified").lower(), run.text(module)
        text = f"{_shape(run.text(shape))} {label}".strip()
        return Group(
            size, count, label, category if category in CATEGORIES else "used", text, stack, name, name
        )

    if subject.allocator is not None or run.kind == "snapshot":
        now, start = moments(view)
        what = what.format(now.name(subject))
        if run.kind == "snapshot" and subject.trace and now.event is not None and start is None:
            live, _ = guessed_blocks(subject.trace, now.event, stacks)
            return _of_records(run, live, None), f"{what}, with guessed categories"
        if subject.device == "cpu" and (subject.samples["stacks_sampled"] > 0).any():
            what += " (only some small blocks have a line)"
        state = layout_at(subject, now)
        chosen = slice(None) if start is None else new_blocks(state, layout_at(subject, start))
        category, storage, stack, size = (
            state.live[name][chosen] for name in ("category", "storage", "stack", "size")
        )
        known = (np.append(state.storages[name], 0)[storage] for name in ("shape", "module"))
        columns, names = [category, *known, stack], (*CATEGORIES, "")
        return _grouped(columns, size, partial(describe, names.__getitem__)), what
    if (sample := view.deep_sample) is None:
        raise MemviewerError(no_samples(subject))
    rows, usage = run.sample_rows("storages", subject.index, sample), subject.usage
    rows = rows[[run.text(device) == subject.device for device in rows["device"]]]
    whole = sum(
        max(int(row[category]), 0)
        for row in usage[usage["sample"] == sample]
        for category in CATEGORIES
        if run.text(row["device"]) == subject.device and view.span is None
    )
    if view.span is not None:
        rows = rows[rows["first_step"] >= int(subject.axes.convert(view.span[0], view.axis, "step"))]
        what += ", of the tensors listed"
    columns = [rows[name] for name in ("category", "shape", "module", "stack")]
    groups = _grouped(columns, rows["bytes"], partial(describe, run.text))
    return groups + _unlisted(whole, groups), what.format(subject.sample_name(sample))
