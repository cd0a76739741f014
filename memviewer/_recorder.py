"""The `recorder` package under a second name, which a program's own `recorder.py` cannot hide."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

__path__ = [os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "recorder")]


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if not level and name.partition(".")[0] == "recorder":
        name = __name__ + name.removeprefix("recorder")
    return builtins.__import__(name, globals, locals, fromlist, level)


class _Redirecting(SourceFileLoader):
    """Finds and loads the viewer's modules so that their `from recorder ...` means this package."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("memviewer.") else None
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if not self.name.startswith(__name__):
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


def serve_the_viewer() -> None:
    """Leave the name `recorder` to the program, unless it has imported our package by that name."""
    imported = getattr(sys.modules.get("recorder"), "__path__", [])
    if __path__ != [*map(os.path.abspath, imported)] and _Redirecting not in sys.meta_path:
        sys.meta_path.insert(0, _Redirecting)
