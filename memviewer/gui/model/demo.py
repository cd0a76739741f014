"""Records the example agent, for the welcome page."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from memviewer.common.errors import MemviewerError


def record_demo(progress: Callable[[float | None, str], None]) -> str:
    """The path of the recording. `progress` may raise, to cancel."""
    if find_spec("torch") is None:
        raise MemviewerError("The demo trains a real agent, so it needs PyTorch: pip install torch")
    folder = Path(tempfile.mkdtemp(prefix="memviewer-demo-"))
    (folder / "train.py").write_bytes((resources.files("memviewer.examples") / "catch.py").read_bytes())
    command = [sys.executable, "-m", "memviewer", "run", "-o", "run.h5", "train.py"]
    with (
        open(folder / "output.txt", "wb") as output,
        subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as training,
    ):
        try:
            while training.poll() is None:
                progress(None, "Training a small agent that leaks")
                with suppress(subprocess.TimeoutExpired):
                    training.wait(0.1)
        finally:
            training.terminate()
    if training.returncode:
        raise MemviewerError(f"The demo failed; its output is in {folder / 'output.txt'}")
    return str(folder / "run.h5")
