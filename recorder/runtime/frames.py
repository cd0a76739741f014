"""Tell the user's code from a library's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from types import FrameType

from ..format import Frame, Stack

OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
# Installed packages, and the code that torch.compile and torch.fx generate.
_LIBRARY_MARKS = ("site-packages", "dist-packages", "torchinductor_", "<frozen ", "<eval_with_key>")
_DEEPEST = 64


@lru_cache(maxsize=8192)
def is_user_file(file: str) -> bool:
    if file.startswith((OWN_FOLDER, STANDARD_FOLDER)) or any(mark in file for mark in _LIBRARY_MARKS):
        return False
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    return not (torch_file and file.startswith(torch_file.rpartition(os.sep)[0] + os.sep))


def frame_at(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, is_user_file(file))


def stack_of(frames: Iterable[FrameType]) -> Stack:
    """From frames, innermost first, without the recorder's own."""
    theirs = (frame for frame in frames if not frame.f_code.co_filename.startswith(OWN_FOLDER))
    return tuple(
        frame_at(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        for frame in islice(theirs, _DEEPEST)
    )


def describe_failure(error: BaseException) -> str:
    """Return the type of an error in the recorder, and our line that met it.

    Its message is left out: torch prints the arguments of a call that it refuses, tensors and all.
    """
    place, entry = "", error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if file.startswith(OWN_FOLDER):
            place = f" at {file.removeprefix(OWN_FOLDER)}:{entry.tb_lineno}"
        entry = entry.tb_next
    return type(error).__name__ + place
