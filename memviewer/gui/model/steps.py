"""The traced steps that the Peak view offers, and which of them it shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from memviewer.analysis.peak import Anatomy, anatomies
from memviewer.analysis.peak.steps import TracedStep, traced_steps
from memviewer.gui.model.subject import Subject

Stretch = Literal["peak", "failure", "run"] | tuple[int, int]
"""The highest step, the one that failed, none but the whole run, or the `key` of a step."""

_MOST_STEPS = 30


@dataclass(frozen=True, eq=False)
class StepList:
    version: object
    steps: list[TracedStep]
    highest: TracedStep | None = None
    anatomy: Anatomy | None = None

    def chosen(self, stretch: Stretch) -> TracedStep | None:
        if stretch == "run":
            return None
        if stretch == "failure":
            return next((step for step in reversed(self.steps) if step.failure is not None), self.highest)
        return next((step for step in self.steps if step.key == stretch), self.highest)

    def name(self, step: TracedStep) -> str:
        why = "out of memory" if step.failure is not None else "the peak" * (step is self.highest)
        return f"step {step.number:,}" + f", {why}" * bool(why)


def steps_version(subject: Subject) -> object:
    return subject.key, subject.traced_rows


def read_steps(subject: Subject) -> StepList:
    steps = traced_steps(subject.run, subject.process, subject.device)
    anatomy = anatomy_of(subject)
    if not steps:
        return StepList(steps_version(subject), [], None, anatomy)
    # The step that the report takes apart, which may not be the very highest.
    ranked = sorted(steps, key=lambda s: (bool(anatomy and s.number == anatomy.step), s.peak_bytes))[::-1]
    listed = {*ranked[:_MOST_STEPS], *[step for step in steps if step.failure is not None][-1:]}
    return StepList(steps_version(subject), [step for step in steps if step in listed], ranked[0], anatomy)


def anatomy_of(subject: Subject) -> Anatomy | None:
    return next((one for one in anatomies(subject.run) if (one.process, one.device) == subject.key[1:]), None)
