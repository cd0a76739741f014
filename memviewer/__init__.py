"""Record a program, and read, diagnose and show recordings. Reading needs no torch."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from memviewer.common.errors import MemviewerError
from memviewer.common.version import __version__

if TYPE_CHECKING:
    from memviewer.library import Recording
    from recorder import Recorder, export_snapshot

__all__ = ["MemviewerError", "Recorder", "__version__", "export_snapshot", "load"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("memviewer._recorder.api"), name)


def load(source: str | os.PathLike[str]) -> Recording:
    """Open a recording, finished or growing, or a PyTorch snapshot. Raises `MemviewerError`."""
    # Imported late: --help and every pytest run import this package.
    import_module("memviewer._recorder").serve_the_viewer()
    from memviewer.library import Recording

    return Recording(source)
