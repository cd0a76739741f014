"""Replace attributes so that it can be undone, and so that torch.compile does not see it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
_ABSENT = object()


class Patch:
    def __init__(self, owner: Any, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

    def remove(self) -> None:
        # Where someone has wrapped ours in turn it stays, and only passes calls on.
        if vars(self._owner).get(self._name) is self._value:
            if self._original is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._original)


def remove_all(patches: list[Patch]) -> None:
    """The last first. If it is interrupted, the list has those that are left."""
    while patches:
        patches.pop().remove()


class Announced:
    """A method that tells when it is looked up. Unlike a wrapper, it adds no frame to tracebacks."""

    def __init__(self, function: Any, announce: Callable[[object], None]) -> None:
        self._function, self._announce = function, announce

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        if instance is not None:
            self._announce(instance)
        return self._function.__get__(instance, kind)


def frame_evaluation() -> Any:
    return sys.modules["torch"]._C._dynamo.eval_frame


def uncompiled(function: F) -> F:
    """Keep Dynamo from compiling a hook that is called under a compiled function."""
    frames = frame_evaluation()
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        )
    else:
        frames.skip_code(function.__code__)
    return function
