"""Read a frame's variables and leave no trace."""

from __future__ import annotations

import ctypes
import sys
from inspect import CO_OPTIMIZED
from types import CellType, FrameType
from typing import Any

from ...runtime.interruptions import reraise_if_interruption

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_IS_PLAIN_BUILD = object.__basicsize__ == 2 * _POINTER
# Places, in pointers. A frame object of Python 3.10 ends with its variables. From 3.11 it points to a record.
_OWN_VARIABLES = FrameType.__basicsize__ // _POINTER - 1
_RECORD, _RECORD_VARIABLES = 3, 9
_Objects = ctypes.POINTER(ctypes.py_object)
_Records = ctypes.POINTER(_Objects)


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's local variables.

    Before Python 3.13, `f_locals` fills a dictionary that stays with the frame. That would keep deleted
    tensors alive, change what the function got from `locals()`, and undo an assignment made in a debugger.
    So there the variables are read where the interpreter keeps them.
    """
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if not _IS_PLAIN_BUILD:
        return {}
    names, in_cells = code.co_varnames, code.co_cellvars + code.co_freevars
    is_old = sys.version_info < (3, 11)
    # From 3.11, an argument that a closure captures keeps its place.
    names += tuple(name for name in code.co_cellvars if is_old or name not in names) + code.co_freevars
    start: Any = ctypes.cast(id(frame), _Objects if is_old else _Records)
    found = {}
    for place, name in enumerate(names):
        try:
            # One expression with no call in it, so that no other thread can end the frame in between.
            value = start[_OWN_VARIABLES + place] if is_old else start[_RECORD][_RECORD_VARIABLES + place]
            found[name] = value.cell_contents if type(value) is CellType and name in in_cells else value
        except ValueError as error:  # It has no value now.
            reraise_if_interruption(error)
    return found
