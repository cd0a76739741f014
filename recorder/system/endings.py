"""How this process ends, as a row of the table `endings`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..format import Frame
from ..format.error_text import without_values
from ..format.masking import masked, own_credentials
from ..format.memory_errors import ON_CHIP, Match, classify
from ..format.timeline import Ending
from ..runtime.frames import OWN_FOLDER, frame_at
from ..runtime.interruptions import reraise_if_interruption

FOLLOWED = "\nIt followed: "
"""In `detail`, between the last exception and the memory error behind it."""

_MOST_ERRORS = 20
_DEEPEST = 64
_LONGEST_READ, _LONGEST_STORED = 200_000, 4000


def uncaught_error() -> BaseException | None:
    """At exit, the exception that ended the program. pytest and IPython leave caught ones there too."""
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if not isinstance(error, BaseException) or hasattr(sys, "ps1"):
        return None
    if traceback is None:  # No code had run yet: the script could not be read or compiled.
        return error
    frame = traceback.tb_frame
    outermost = frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return error if outermost else None


def ending(error: BaseException | None) -> dict[str, Any]:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return {"how": Ending.EXIT}
    try:
        return _failure(error)
    except MemoryError:  # There is too little left even to read the message.
        return {"how": Ending.OOM, "detail": type(error).__name__}


def _failure(error: BaseException) -> dict[str, Any]:
    # Ctrl-C ends a program, whatever error was being handled at the time.
    chain = [] if isinstance(error, KeyboardInterrupt) else islice(_chain(error), _MOST_ERRORS)
    matches = [(match, cause) for cause in chain if (match := _memory_error(cause))]
    if not matches:
        if isinstance(error, SystemExit):
            return {"how": Ending.EXIT}
        return {
            "how": Ending.EXCEPTION,
            "detail": _storable(error),
            "stack": _stack(error),
        }
    match, cause = min(matches, key=lambda pair: pair[0].probable)
    errors = [error] if cause is error else [error, cause]
    return {
        "how": Ending.EXCEPTION if match.probable or match.memory == ON_CHIP else Ending.OOM,
        "detail": FOLLOWED.join(map(_storable, errors)),
        "source": match.source,
        "stack": _stack(*reversed(errors)),
    }


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, and those that Python would print with it. The nearest come first."""
    errors = [error]
    for one in errors:
        yield one
        before = one.__cause__ if one.__suppress_context__ else one.__context__
        is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(one).__mro__)
        for other in (before, *(getattr(one, "exceptions", ())[:_MOST_ERRORS] if is_group else ())):
            if other is not None and not any(other is seen for seen in errors):
                errors.append(other)


def _memory_error(error: BaseException) -> Match | None:
    if matches := classify(_text(error)):
        return matches[-1]
    return Match("python", False, "") if isinstance(error, MemoryError) else None


def _storable(error: BaseException) -> str:
    is_about_memory = _memory_error(error) is not None
    return _shortened(
        without_values(masked(_text(error), own_credentials()), is_about_memory), _LONGEST_STORED
    )


def _text(error: BaseException) -> str:
    try:
        message = _shortened(str(error), _LONGEST_READ)
    except Exception as failure:
        reraise_if_interruption(failure)
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _shortened(text: str, longest: int) -> str:
    """Both ends are kept, since an error that is passed on from a worker comes after its traceback."""
    if len(text) <= longest:
        return text
    head, tail = text[: longest // 2], text[-longest // 2 :]
    return f"{head.rpartition(' ')[0]}\n...\n{tail.partition(' ')[2]}"


def _stack(*errors: BaseException) -> tuple[Frame, ...]:
    """Innermost first. It begins in the worker, where the first error quotes a worker's traceback."""
    quoted = re.findall(r'File "([^"\n]{1,1000}\.py)", line (\d{1,9}), in (\S{1,200})', _text(errors[0]))
    frames = [frame_at(file, int(line), function) for file, line, function in reversed(quoted)]
    for error in errors:
        outermost_first, entry = [], error.__traceback__
        while entry is not None:
            code = entry.tb_frame.f_code
            outermost_first.append(frame_at(code.co_filename, entry.tb_lineno or 0, code.co_name))
            entry = entry.tb_next
        frames += reversed(outermost_first)
    return tuple(islice((frame for frame in frames if not frame.file.startswith(OWN_FOLDER)), _DEEPEST))
