"""The names in a program from which a search starts."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ...runtime.frames import OWN_FOLDER, is_user_file
from ...runtime.isolation import callers, other_stacks
from ...runtime.unpatched import interpreter
from .variables import variables

LIBRARY_COST = 30.0
"""Any path from the user's own names is better than one from a library's."""
_LEFTOVER_COST = 12.0
"""A cell's result or the last error counts only for what none of the user's variables holds."""
_MOST_CELLS = 500
MAIN = ("__main__", "__mp_main__")
_NOTEBOOK_ALIAS = re.compile(r"_\d+|_i+\d*|_[iod]h|In|exit|quit|get_ipython")
_DEEPEST_STACK = 200
_LARGEST_PACKAGE, _MOST_FILES = 40, 200


class Root(NamedTuple):
    name: str
    value: Any
    origin: str
    cost: float
    scope: tuple[str, str] = ("", "")
    """The file and the function in which the name is known."""


def namespace(module: object) -> dict[str, Any]:
    """A module's variables, without waking one that loads lazily."""
    if not issubclass(type(module), ModuleType):
        return {}
    found: dict[str, Any] = vars(ModuleType)["__dict__"].__get__(module)
    return found


class UserModules:
    """The modules of the user's own code, looked for again only when more have been imported."""

    def __init__(self) -> None:
        self._count = 0
        self._names: list[str] = []
        self.files: list[str] = []

    def namespaces(self) -> list[dict[str, Any]]:
        """Without those of a large package, such as a library in a checkout, which is swept instead."""
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            files = {name: namespace(module).get("__file__") for name, module in list(sys.modules.items())}
            own = {n: f for n, f in files.items() if type(f) is str and f.endswith(".py") and is_user_file(f)}
            sizes = Counter(name.partition(".")[0] for name in own)
            ordered = sorted(own, key=lambda name: sizes[name.partition(".")[0]])
            small = [name for name in ordered if sizes[name.partition(".")[0]] <= _LARGEST_PACKAGE]
            self._names = ["__main__", *small[: 2 * _LARGEST_PACKAGE]]
            self.files = [own[name] for name in ordered[:_MOST_FILES]]
        return [namespace(sys.modules.get(name)) for name in self._names]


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


def roots(frames: list[FrameType], modules: Iterable[dict[str, Any]]) -> Iterator[Root]:
    user_frames = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
    # A spawned child's functions have other globals than its `__main__`, so those of frames come first.
    for names in {id(names): names for names in (*(f.f_globals for f in user_frames), *modules)}.values():
        yield from _globals(names)
    for depth, frame in enumerate(frames):
        code = frame.f_code
        origin, cost = ("user", 0.0) if frame in user_frames else ("library", LIBRARY_COST)
        for name, value in variables(frame).items():
            scope = (code.co_filename, code.co_name)
            yield Root(f"{code.co_name}() local {name}", value, origin, cost + depth / 1000, scope)
    for name in ("last_traceback", "last_value"):
        yield Root(f"sys.{name}", getattr(sys, name, None), "user", _LEFTOVER_COST)
    # Inside a bare `except`, the exception has no name, and its traceback keeps the frames that failed.
    # All threads, since an allocation in backward fails on another thread than the one that handles errors.
    for handled in interpreter._current_exceptions().values():
        error = handled[1] if type(handled) is tuple else handled  # a triple before Python 3.12
        yield Root("sys.exception()", error, "user", 2.5)


def _globals(names: dict[str, Any]) -> Iterator[Root]:
    module = str(names.get("__name__", "__main__"))
    prefix, cost = ("", 0.0) if module in MAIN else (module + ".", 1.5)
    notebook = "_oh" in names
    last = _LEFTOVER_COST + 1 if notebook else 2.5  # `_` is the last result, which has a cell number too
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
