"""malloc's arenas, in the viewer's own process."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress

_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """glibc gives each thread an arena, and each keeps the largest arrays that it ever held."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
