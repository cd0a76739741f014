"""The names in a program from which a dump starts."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ...runtime.frames import OWN_FOLDER, is_user_file
from ...runtime.isolation import callers, other_stacks
from ...runtime.unpatched import interpreter
from .variables import variables

_LIBRARY_COST = 120
"""Any path from the user's own names is better than one from a library's."""
_LEFTOVER_COST = 60
"""A cell's result or the last error counts only for what none of the user's variables holds."""
_OTHER_MODULE_COST, _UNDERSCORE_COST = 3, 5
_MOST_CELLS = 500
MAIN = ("__main__", "__mp_main__")
_NOTEBOOK_ALIAS = re.compile(r"_\d+|_i+\d*|_[iod]h|In|exit|quit|get_ipython")
_DEEPEST_STACK = 200


class Root(NamedTuple):
    name: str
    value: Any
    origin: str
    cost: int
    """An object belongs to its cheapest path. A link in a path costs about 2."""
    scope: tuple[str, str] = ("", "")
    """The file and the function in which the name is known."""


def namespace(module: object) -> dict[str, Any]:
    """A module's variables, without waking one that loads lazily."""
    if not issubclass(type(module), ModuleType):
        return {}
    found: dict[str, Any] = vars(ModuleType)["__dict__"].__get__(module)
    return found


def running_frames(error: BaseException | None) -> list[FrameType]:
    """The frames of every thread, and those that a fatal exception came through. Outermost first."""
    # Not this very frame: one that refers to itself would keep its callers' variables until a collection.
    stacks = [callers(interpreter._getframe(1)), *other_stacks().values()]
    frames = [
        frame
        for stack in stacks
        for frame in stack[::-1][:_DEEPEST_STACK]
        if not frame.f_code.co_filename.startswith(OWN_FOLDER)
    ]
    traceback = None if error is None else error.__traceback__
    while traceback is not None and len(frames) < 10 * _DEEPEST_STACK:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return list(dict.fromkeys(frames))


def own_variables() -> list[Any]:
    """Return what the recorder's running calls hold, which no name of the program leads to."""
    stacks = [callers(interpreter._getframe(1)), *other_stacks().values()]
    own = [frame for stack in stacks for frame in stack if frame.f_code.co_filename.startswith(OWN_FOLDER)]
    return [value for frame in own for value in variables(frame).values()]


def roots(frames: list[FrameType], modules: Iterable[dict[str, Any]]) -> Iterator[Root]:
    for names in modules:
        yield from _globals(names)
    for frame in frames:
        code = frame.f_code
        origin, cost = ("user", 0) if is_user_file(code.co_filename) else ("library", _LIBRARY_COST)
        for name, value in variables(frame).items():
            yield Root(
                f"{code.co_name}() local {name}", value, origin, cost, (code.co_filename, code.co_name)
            )
    for name in ("last_traceback", "last_value"):
        yield Root(f"sys.{name}", getattr(sys, name, None), "user", _LEFTOVER_COST)
    # Inside a bare `except`, the exception has no name, and its traceback keeps the frames that failed.
    # All threads, since an allocation in backward fails on another thread than the one that handles errors.
    for handled in interpreter._current_exceptions().values():
        error = handled[1] if type(handled) is tuple else handled  # a triple before Python 3.12
        yield Root("sys.exception()", error, "user", _UNDERSCORE_COST)


def _globals(names: dict[str, Any]) -> Iterator[Root]:
    module = str(names.get("__name__", "__main__"))
    prefix, cost = ("", 0) if module in MAIN else (module + ".", _OTHER_MODULE_COST)
    notebook = "_oh" in names
    last = (
        _LEFTOVER_COST + 1 if notebook else _UNDERSCORE_COST
    )  # `_` is the last result, which has a cell number too
    scope = (str(names.get("__file__", "")), "")
    for name, value in list(names.items()):
        if type(name) is not str or (name.startswith("__") and name.strip("_")):
            continue
        if notebook and name == "Out" and type(value) is dict:
            for cell, result in list(value.items())[-_MOST_CELLS:]:
                if type(cell) is int:
                    yield Root(f"global Out[{cell}]", result, "user", _LEFTOVER_COST)
        elif not (notebook and _NOTEBOOK_ALIAS.fullmatch(name)):
            yield Root(
                f"global {prefix}{name}", value, "user", cost + (0 if name.strip("_") else last), scope
            )
