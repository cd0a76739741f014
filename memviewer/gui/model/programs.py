"""Programs that the window starts: `memviewer run` around the user's command, and `memviewer attach`."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from memviewer.common.errors import MemviewerError
from memviewer.common.plain_text import printable
from memviewer.store.local import files
from recorder.format.masking import masked

_TAIL_BYTES = 64 << 10
_SETTING = re.compile(r"\w+=")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Program:
    """It has a session of its own and writes to a file, so that training outlives the window."""

    def __init__(
        self, title: str, command: str, words: Sequence[str], folder: str, settings: Sequence[str] = ()
    ) -> None:
        """`settings` are of the form NAME=value. As arguments, other users could read them."""
        self.title, self.attaches = title, command == "attach"
        self._asked_to_stop = False
        home = Path(folder.strip() or ".").expanduser().absolute()
        if not os.path.isdir(home):
            raise MemviewerError(f"There is no folder {home}")
        names = (home / f"run{f'-{n}' * (n > 1)}.h5" for n in itertools.count(1))
        self.recording = next(
            str(path)
            for path in names
            if not files.exists(str(path)) and not os.path.lexists(path.with_suffix(".log"))
        )
        self.log = Path(self.recording).with_suffix(".log")
        try:
            with open(self.log, "xb") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "memviewer", command, "-o", self.recording, *words],
                    cwd=home,
                    env={
                        **os.environ,
                        "PYTHONUNBUFFERED": "1",
                        **dict(one.split("=", 1) for one in settings),
                    },
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise MemviewerError(f"Cannot record in {home}: {getattr(error, 'strerror', error)}") from None

    @property
    def code(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    @property
    def has_recording(self) -> bool:
        return os.path.lexists(self.recording)

    def output(self) -> str:
        """The end of what it has written, as a terminal would show it."""
        try:
            with open(self.log, "rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                text = _COLOUR_CODE.sub("", file.read().decode("utf-8", "replace"))
        except OSError as error:
            return f"Cannot read {self.log}: {error.strerror}"
        lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip("\n").split("\n"))
        return "\n".join(printable(line.expandtabs()) for line in lines)

    def stop(self) -> None:
        """As Ctrl-C would. A program that stays gets SIGTERM the next time."""
        self._process.send_signal(signal.SIGTERM if self._asked_to_stop or self.attaches else signal.SIGINT)
        self._asked_to_stop = True


def record(command: str, folder: str) -> Program:
    """`command` is as it would be typed, with or without its `python`. No shell runs it."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise MemviewerError(f"The command cannot be read: {str(error).lower()}") from None
    settings = list(itertools.takewhile(_SETTING.match, words))
    words = [os.path.expanduser(word) for word in words[len(settings) :]]
    if not words:
        raise MemviewerError("Type the command that starts your program, such as: python train.py")
    words = words[2:] if words[:2] == ["memviewer", "run"] else ["--", *words]
    return Program(masked(command), "run", words, folder, settings)


def attach(pid: int, inject: bool, folder: str) -> Program:
    return Program(f"Process {pid}", "attach", [str(pid), "--no-window", *["--inject"] * inject], folder)


def demo() -> Program:
    if find_spec("torch") is None:
        raise MemviewerError("The demo trains a real agent, so it needs PyTorch: pip install torch")
    folder = tempfile.mkdtemp(prefix="memviewer-demo-")
    Path(folder, "train.py").write_bytes((resources.files("memviewer.examples") / "catch.py").read_bytes())
    return Program("A small agent that leaks", "run", ["train.py"], folder)
