"""Have the main thread do something between two of its bytecodes, as it would a signal handler."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from .patches import frame_evaluation, uncompiled
from .unpatched import interpreter, python_api

_add_pending_call = python_api("Py_AddPendingCall", ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
_IS_TRUE = ctypes.cast(ctypes.pythonapi["PyObject_IsTrue"], ctypes.c_void_p)
_CLEAR_SET = ctypes.cast(ctypes.pythonapi["PySet_Clear"], ctypes.c_void_p)

# The interpreter holds no reference to the argument of a pending call, which may run at any later time.
_KEPT: list[MainThreadCall] = []


class MainThreadCall:
    """Queues `PyObject_IsTrue(self)` as a pending call. A ctypes callback would swallow Ctrl-C."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._queued: set[bool] = set()
        """Emptied by a call of its own, from C, since an exception can land before our first line runs."""
        self._frames: Any = None

    def request(self, torch_ready: bool) -> None:
        """Queue the call. It waits while the main thread is blocked or inside a long operation."""
        if torch_ready and self._frames is None:
            uncompiled(MainThreadCall.__bool__)
            self._frames = frame_evaluation()
        if not self._queued and not interpreter.is_finalizing():
            _KEPT.append(self)
            self._queued.add(True)
            if _add_pending_call(_CLEAR_SET, self._queued) or _add_pending_call(_IS_TRUE, self):
                self._queued.clear()

    def __bool__(self) -> bool:
        frames = self._frames
        evaluation = frames.set_eval_frame(None) if frames else None
        try:
            self._function()
        finally:
            if frames:
                frames.set_eval_frame(evaluation)
            _KEPT.remove(self)
        return False
