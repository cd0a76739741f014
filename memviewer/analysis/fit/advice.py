"""The changes worth making, ranked, each with its saving and the code to write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from memviewer.analysis.common.sums import sums_by
from memviewer.analysis.fit.checkpointing import called_classes
from memviewer.analysis.fit.optimizers import OPTIMIZERS, recorded_optimizer
from memviewer.analysis.fit.prediction import Changes, Prediction, Predictor
from memviewer.analysis.fit.step import LIKELY, NotPredictable, of_category
from memviewer.analysis.peak.anatomy import Category

_CLASSES_TRIED = 4
_LEAST_SAVING = 0.02
"""Of the peak. Less is not worth a change."""
_WRAPPERS = ("Sequential", "ModuleList", "DistributedDataParallel", "DataParallel", "OptimizedModule")


@dataclass(frozen=True)
class Advice:
    prediction: Prediction
    title: str
    saving_bytes: int
    code: str
    same_result: bool
    """Training computes what it did before, up to rounding."""
    caveat: str = ""


def title_of(changes: Changes, recorded_batch: int | None) -> str:
    words = [f"checkpoint {' and '.join(changes.checkpoint)}"] if changes.checkpoint else []
    words += ["bf16"] * changes.bf16
    if changes.optimizer:
        words.append(
            {"fused": "fused Adam", "adam": "Adam", "sgd": "SGD"}.get(changes.optimizer, "SGD with momentum")
        )
    if changes.batch_size is not None:
        before = f"{recorded_batch:,} to " if recorded_batch else ""
        words.append(f"batch {before}{changes.batch_size:,}" + " with accumulation" * changes.accumulate)
    return ", ".join(words) or "as recorded"


def ranked_advice(predictor: Predictor) -> list[Advice]:
    """The largest saving first. If the run does not fit, those that are enough and harmless lead."""
    recorded = predictor.predict(Changes())
    short = bool(predictor.room) and (recorded.fits is False or predictor.recorded.died)
    found = []
    for candidates in (_batches, _checkpoints, _precisions, _optimizers):
        with suppress(NotPredictable):
            found += [_advice(predictor, recorded, one) for one in candidates(predictor, short)]
    found = [
        one
        for one in found
        if one.saving_bytes >= _LEAST_SAVING * recorded.peak_bytes or (one.prediction.fits and short)
    ]
    if short and not any(one.prediction.fits for one in found):
        found += _together(predictor, recorded, found)
    return sorted(
        found, key=lambda one: (short and (not one.prediction.fits, not one.same_result), -one.saving_bytes)
    )


def _batches(predictor: Predictor, short: bool, others: Changes | None = None) -> Iterator[Changes]:
    if predictor.batch is None or (size := predictor.batch.size) == 1:
        return
    changes = replace(others or Changes(), accumulate=predictor.recorded.trains)
    largest = size - 1
    if short and not predictor.recorded.open_ended:
        largest = min(predictor.largest_batch_size(changes), largest) or 1
    # Equal parts keep the effective batch size.
    parts = next(count for count in range(-(-size // largest), size + 1) if size % count == 0)
    equal, most = size // parts, min(largest, size // 2)
    yield replace(changes, batch_size=equal if 2 * equal >= most else most)


def _checkpoints(predictor: Predictor, short: bool) -> Iterator[Changes]:
    """Of the classes that are called several times and hold most activations, the one that saves most."""
    steps = predictor.recorded.main
    blocks = steps.blocks[of_category(steps.blocks, Category.ACTIVATIONS)]
    blocks = blocks[(blocks["freed_by"] >= 0) | np.isinf(blocks["died"])]
    held: Counter[str] = Counter()
    for module, size in sums_by(blocks["module"], blocks["bytes"][:, LIKELY]).items():
        classes = set()
        while module in steps.callers and steps.callers[module][0] < module:
            module, name = steps.callers[module]
            classes.add(name)
        held.update(dict.fromkeys(classes, size))
    calls, passes = called_classes(steps), max(len(steps.model_calls), 1)
    names = [name for name, _ in held.most_common() if calls[name] > passes and name not in _WRAPPERS]
    choices = [Changes(checkpoint=(name,)) for name in names[:_CLASSES_TRIED]]
    if choices:
        yield min(choices, key=predictor.likely_bytes)


def _precisions(predictor: Predictor, short: bool) -> Iterator[Changes]:
    yield Changes(bf16=True)


def _optimizers(predictor: Predictor, short: bool) -> Iterator[Changes]:
    if (recorded := recorded_optimizer(predictor.recorded.main)) is not None:
        yield from [Changes(optimizer="fused")] * (recorded.like == "adam")
        yield from [Changes(optimizer="sgd")] * (recorded.like != "sgd")


def _together(predictor: Predictor, recorded: Prediction, singles: list[Advice]) -> list[Advice]:
    """The first set of changes that is enough, where no single one is."""
    others = sorted(
        (one for one in singles if one.prediction.changes.batch_size is None),
        key=lambda one: not one.same_result,
    )
    for count in range(1, len(others) + 1):
        for chosen in combinations([one.prediction.changes for one in others], count):
            if sum(one.optimizer is not None for one in chosen) > 1:
                continue
            changes = Changes(
                checkpoint=sum((one.checkpoint for one in chosen), ()),
                bf16=any(one.bf16 for one in chosen),
                optimizer=next(filter(None, (one.optimizer for one in chosen)), None),
            )
            with suppress(NotPredictable):
                for candidate in (*[changes] * (count > 1), *_batches(predictor, True, changes)):
                    if (advice := _advice(predictor, recorded, candidate)).prediction.fits:
                        return [advice]
    return []


def _advice(predictor: Predictor, recorded: Prediction, changes: Changes) -> Advice:
    prediction, steps = predictor.predict(changes), predictor.recorded.main
    batch = predictor.batch.size if predictor.batch else None
    code, caveats, same = [], [], True
    normalises = any("BatchNorm" in name for name in called_classes(steps))
    if changes.batch_size and batch:
        parts = -(-batch // changes.batch_size)
        code.append(f"use a batch of {changes.batch_size:,}")
        if changes.accumulate:
            code[-1] += (
                f", call (loss / {parts}).backward() on each, and step the optimizer after every {parts}"
            )
            if normalises or predictor.has_pairs:
                same = False
                caveats.append(
                    "BatchNorm sees the smaller batch" if normalises else "the loss sees fewer pairs"
                )
            elif batch % changes.batch_size:
                same = False
                caveats.append(f"the effective batch becomes {parts * changes.batch_size:,}")
    for name in changes.checkpoint:
        code.append(
            f"call each {name} as torch.utils.checkpoint.checkpoint(module, *inputs, use_reentrant=False)"
        )
        caveats.append(
            "it runs their forward pass twice"
            + ", which also moves BatchNorm's running statistics" * normalises
        )
    if changes.bf16:
        device = steps.device.partition(":")[0]
        code.append(
            f'compute the loss under torch.autocast("{device}", torch.bfloat16), and call backward outside it'
        )
        same = False
        caveats.append("it rounds more coarsely")
    if changes.optimizer == "fused":
        optimizer = recorded_optimizer(steps)
        code.append(f"pass fused=True to {optimizer.class_name if optimizer else 'Adam'}")
    elif changes.optimizer:
        code.append(f"use {OPTIMIZERS[changes.optimizer].code}")
        same = False
        caveats.append("it learns differently, and needs its own learning rate")
    saving = recorded.peak_bytes - prediction.peak_bytes
    return Advice(prediction, title_of(changes, batch), saving, "; ".join(code), same, "; ".join(caveats))
