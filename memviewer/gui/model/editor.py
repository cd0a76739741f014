"""Opens a source line in the user's editor."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from memviewer.common.errors import MemviewerError

_GOTO = ("--goto", "{file}:{line}")
_SUFFIX = ("{file}:{line}",)
_PLUS = ("+{line}", "{file}")
_EDITORS = {
    "code": _GOTO,
    "cursor": _GOTO,
    "codium": _GOTO,
    "pycharm": ("--line", "{line}", "{file}"),
    "subl": _SUFFIX,
    "zed": _SUFFIX,
    "kate": ("--line", "{line}", "{file}"),
    "gedit": _PLUS,
    "gvim": _PLUS,
}
_NEED_A_TERMINAL = ("vi", "vim", "nvim", "nano", "pico", "micro", "hx", "ed", "joe")


def editor_command(file: str, line: int) -> list[str]:
    """The editor's command. The desktop's file handler is never used, since it might run the file."""
    if "\0" in file or not os.path.isfile(file):
        raise MemviewerError(f"{file} is not on this machine")
    for choice in (os.environ.get("VISUAL", ""), os.environ.get("EDITOR", ""), *_EDITORS):
        try:
            words = shlex.split(choice, posix=os.name != "nt")
        except ValueError:
            continue
        program = shutil.which(words[0]) if words else None
        # Windows hands the arguments of a batch file to its shell.
        if program is None or Path(program).suffix.lower() in (".bat", ".cmd"):
            continue
        if (name := Path(words[0]).stem) not in _NEED_A_TERMINAL:
            where = [word.format(file=os.path.abspath(file), line=line) for word in _EDITORS.get(name, _PLUS)]
            return [program, *words[1:], *where]
    raise MemviewerError("No editor with a window was found. Name yours in the variable VISUAL")
