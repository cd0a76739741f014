"""Read, diagnose and show recordings. Needs no torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from memviewer.common.errors import MemviewerError
from memviewer.common.version import __version__

if TYPE_CHECKING:
    from memviewer.library import Recording

__all__ = ["MemviewerError", "__version__", "load"]


def load(source: str | os.PathLike[str]) -> Recording:
    """Open a recording, finished or growing, or a PyTorch snapshot. Raises `MemviewerError`."""
    # Imported late: --help and every pytest run import this package.
    from memviewer.library import Recording

    return Recording(source)
