"""What would fit: as cards and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from memviewer.analysis.fit import (
    Advice,
    Changes,
    NotPredictable,
    Prediction,
    Predictor,
    ranked_advice,
    title_of,
)
from memviewer.common.units import format_bytes
from memviewer.reports.card import Card
from memviewer.reports.fields import fields

_MOST_IN_A_LINE = 3
_CROWDED, _ROOMY = 0.8, 1.25
"""A run that takes this part of its room is near the limit. One whose batch can grow so much has room."""
_NOTABLE_GAP = 0.02


class Answer:
    """To one question. With no change named, it ranks the changes."""

    def __init__(self, predictor: Predictor, changes: Changes) -> None:
        self.predictor, self.recorded, self.changes = predictor, predictor.recorded, changes
        self.prediction = predictor.predict(changes)
        self.recorded_batch = predictor.batch.size if predictor.batch else None

    @cached_property
    def advice(self) -> list[Advice]:
        return ranked_advice(self.predictor) if self.changes == Changes() else []

    @cached_property
    def largest(self) -> int | str:
        """The largest batch size that surely fits, or why that is unknown."""
        try:
            return self.predictor.largest_batch_size(self.changes)
        except NotPredictable as reason:
            return str(reason)

    @cached_property
    def no_batch(self) -> str | None:
        return self.predictor.why_no_batch_fits(self.changes)

    @property
    def is_short(self) -> bool:
        return self.recorded.died or self.prediction.fits is False

    def figure(self, prediction: Prediction) -> str:
        return "at least " * self.recorded.died + format_bytes(prediction.peak_bytes)

    def notes(self) -> Iterator[str]:
        recorded, room = self.recorded, self.predictor.room
        if recorded.died:
            rest = "is unknown" if recorded.open_ended else "is guessed, generously, for the top of a range"
            yield f"The step died part of the way, so the figures are lower bounds. The rest of it {rest}."
        elif recorded.untraced_bytes > _NOTABLE_GAP * recorded.peak_bytes:
            more = format_bytes(recorded.untraced_bytes)
            yield f"The run's peak is {more} above the traced steps. That part is taken to change as they do."
        if room and room.settings is None:
            yield "On the CPU only tensors count. Python and its libraries need some hundred MiB more."
        elif room and not room.outside_is_measured:
            yield "The memory outside the allocator was not measured, so a usual size stands in for it."


def fit_cards(answer: Answer) -> Iterator[Card]:
    """The output of `memviewer fit`."""
    prediction, predictor, rows = answer.prediction, answer.predictor, []
    if answer.changes != Changes() or answer.recorded.died:
        rows.append(("range", _range(prediction)))
    if answer.changes != Changes():
        rows.append(("recorded", format_bytes(answer.recorded.peak_bytes)))
    if predictor.batch:
        rows.append(("batch", f"recorded with {predictor.batch.size:,}, {predictor.batch.source}"))
    rows += [*_room_rows(answer), *(("note", text) for text in answer.notes())]
    tag = {True: "FITS", False: "TOO BIG", None: "MAY FIT" if predictor.room else "PEAK"}[prediction.fits]
    phase = f" in {prediction.phase}" if prediction.phase else ""
    title = title_of(answer.changes, answer.recorded_batch)
    yield Card(tag, f"{answer.figure(prediction)} on {answer.recorded.device}{phase}: {title}", tuple(rows))
    for advice in answer.advice:
        rows = [("range", _range(advice.prediction)), ("code", advice.code), ("result", _result(advice))]
        yield Card("", f"{advice.title}: {_effect(answer, advice)}", tuple(rows))


def _range(prediction: Prediction) -> str:
    low, high = format_bytes(prediction.low_bytes), prediction.high_bytes
    return f"{low} or more" if high is None else f"{low} to {format_bytes(high)}"


def _room_rows(answer: Answer) -> Iterator[tuple[str, str]]:
    if (room := answer.predictor.room) is None:
        return
    text = format_bytes(room.capacity_bytes)
    if room.outside_bytes:
        outside = format_bytes(room.outside_bytes)
        text = f"{format_bytes(max(room.bytes, 0))} ({text} less {outside} outside the allocator)"
    if answer.prediction.reserved_bytes and not answer.recorded.died:
        text += f", of which the allocator would reserve {format_bytes(answer.prediction.reserved_bytes)}"
    yield "room", text
    yield "largest", answer.no_batch or _largest(answer.largest)


def _largest(size: int | str) -> str:
    if isinstance(size, str):
        return f"unknown: {size}"
    return f"a batch of {size:,} fits" if size else "no batch size is sure to fit"


def _effect(answer: Answer, advice: Advice) -> str:
    text = answer.figure(advice.prediction)
    if advice.saving_bytes > 0:
        text += f", {format_bytes(advice.saving_bytes)} less"
    if answer.is_short and answer.predictor.room:
        text += {True: "; enough", False: "; not enough", None: "; may be enough"}[advice.prediction.fits]
    return text


def _result(advice: Advice) -> str:
    if advice.same_result:
        return "training stays the same" + (f"; {advice.caveat}" if advice.caveat else "")
    return f"training changes: {advice.caveat}" if advice.caveat else "the outputs stay the same"


def post_mortem_card(answer: Answer, prefix: str) -> Card:
    """The changes that would have saved a run, best first."""
    rows = [("batch", answer.no_batch)] if answer.no_batch else []
    useful = [one for one in answer.advice if one.prediction.fits is not False]
    for place, advice in enumerate(useful[:_MOST_IN_A_LINE], 1):
        effect = f"{advice.title}: {_effect(answer, advice)}"
        rows.append((f"{place}.", f"{effect}. To do that, {advice.code}. {_sentence(_result(advice))}"))
    if not useful:
        rows.append(
            ("changes", "No batch size, checkpointing, autocast or optimizer that was tried is enough.")
        )
    rows += [("note", text) for text in answer.notes()]
    room = answer.predictor.room
    needs = f"The step needs {answer.figure(answer.prediction)}"
    return Card(
        "FIT", f"{prefix}{needs}, and there is room for {format_bytes(room and room.bytes)}", tuple(rows)
    )


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def peak_rows(answer: Answer) -> Iterator[tuple[str, str]]:
    """For the card of a peak that fitted."""
    room, batch = answer.predictor.room, answer.recorded_batch
    crowded = room is not None and answer.recorded.peak_bytes > _CROWDED * room.bytes
    has_room = room and not crowded
    if has_room and batch and isinstance(answer.largest, int) and answer.largest >= _ROOMY * batch:
        yield "room", f"The batch can grow from {batch:,} to {answer.largest:,} (an estimate)."
    elif answer.advice:
        best = answer.advice[:_MOST_IN_A_LINE]
        text = "; ".join(f"{one.title}: {format_bytes(one.prediction.peak_bytes)}" for one in best)
        near = f"Near the limit of {format_bytes(room.bytes)}. " if room and crowded else ""
        yield "to fit", f"{near}{text} (estimates; see `memviewer fit`)"


def fit_document(answer: Answer) -> dict[str, Any]:
    room = answer.predictor.room
    largest = answer.largest if room else None
    return {
        **_prediction_document(answer, answer.prediction),
        "device": answer.recorded.device,
        "recorded_peak_bytes": answer.recorded.peak_bytes,
        "recorded_batch_size": answer.recorded_batch,
        "lower_bound": answer.recorded.died,
        "capacity_bytes": room and room.capacity_bytes,
        "outside_bytes": room and room.outside_bytes,
        "largest_batch_size": largest if isinstance(largest, int) else None,
        "notes": [*filter(None, [answer.no_batch, isinstance(largest, str) and largest]), *answer.notes()],
        "changes": [
            {
                **_prediction_document(answer, one.prediction),
                **fields(one, "title saving_bytes code same_result caveat"),
            }
            for one in answer.advice
        ],
    }


def _prediction_document(answer: Answer, prediction: Prediction) -> dict[str, Any]:
    changes = replace(prediction.changes, batch_size=prediction.changes.batch_size or answer.recorded_batch)
    return {
        **fields(prediction, "peak_bytes low_bytes high_bytes reserved_bytes phase fits"),
        **fields(changes, "batch_size accumulate checkpoint optimizer"),
        "precision": "bf16" if changes.bf16 else None,
    }
