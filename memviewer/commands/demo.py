"""`memviewer demo`: train a small leaking agent and open the result."""

from __future__ import annotations

import argparse
import itertools
import shlex
import sys
import tempfile
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from memviewer.commands.main import main
from memviewer.common.errors import MemviewerError

EXAMPLES = """examples:
  memviewer demo    leaves train.py and run.h5 in a new folder, memviewer-demo
"""

NEXT = """
To fix the leak, add `agent.saved_actions.clear()` after `optimizer.step()` in train.py. To confirm it:
  cd {folder}
  memviewer run -o fixed.h5 train.py
  memviewer compare run.h5 fixed.h5"""


def execute(args: argparse.Namespace) -> int:
    from memviewer.gui.launch import has_display

    if find_spec("torch") is None:
        raise MemviewerError("the demo trains a real agent, so it needs PyTorch: pip install torch")
    folder = _new_folder()
    script, recording, picture = folder / "train.py", folder / "run.h5", folder / "window.png"
    script.write_bytes((resources.files("memviewer.examples") / "catch.py").read_bytes())
    print(f"Training {script} under `memviewer run`.", file=sys.stderr)
    if code := main(["run", "-o", str(recording), str(script)]):
        return code
    print(NEXT.format(folder=shlex.quote(str(folder))), file=sys.stderr)
    if has_display():
        return main(["open", str(recording)])
    code = main(["open", str(recording), "--screenshot", str(picture)])
    if not code:
        print(f"\nThere is no display, so a picture of the window is in {picture}", file=sys.stderr)
    return code


def _new_folder() -> Path:
    """Make a new folder. An earlier one is not reused, since the user may have edited the script there."""
    for number in itertools.count(1):
        folder = Path("memviewer-demo" if number == 1 else f"memviewer-demo-{number}")
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            continue
        except OSError:
            break
    return Path(tempfile.mkdtemp(prefix="memviewer-demo-"))
