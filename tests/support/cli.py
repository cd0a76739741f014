"""Run the command line as a user would. Needs only the standard library, and no installed package."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
MEMVIEWER = [sys.executable, "-m", "memviewer"]
PATIENCE = 300
"""Seconds before a test gives up. It only matters when something hangs."""


def environment(**extra):
    """For child processes: one torch thread and no display. A value of None removes a variable."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "DISPLAY": None, "WAYLAND_DISPLAY": None}
    if not any(metadata.distributions(name="memviewer", path=[p for p in sys.path if p != str(ROOT)])):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    return {name: str(value) for name, value in {**env, **extra}.items() if value is not None}


def execute(*command, cwd=None, env=None, input=None, code=0, timeout=PATIENCE):
    """Run a program and check its exit code, unless `code` is None. `env` adds to `environment()`."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**(env or {})),
        input=input or "",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )
    assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def memviewer(*words, **how):
    return execute(*MEMVIEWER, *words, **how)


def python(*words, **how):
    return execute(sys.executable, *words, **how)


def refusal(*words, **how):
    """The one line with which bad input is refused."""
    done = memviewer(*words, code=2, **how)
    lines = done.stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("memviewer: "), done.stderr
    return lines[0]


def report(*sources):
    return json.loads(memviewer("report", *sources, "--json").stdout)


def write_script(folder, text, name="train.py"):
    """Indentation and leading blank lines are removed."""
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


@dataclass
class Recording:
    path: Path
    script: Path
    done: subprocess.CompletedProcess

    @cached_property
    def report(self):
        return report(self.path)

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def leaks(self):
        return [finding for finding in self.findings if finding["severity"] == "leak"]

    def line(self, part):
        """The number of the one line of the script that contains `part`."""
        lines = self.script.read_text(encoding="utf-8").splitlines()
        (number,) = (n for n, text in enumerate(lines, 1) if part in text)
        return number


def record(folder, text, *args, options=(), env=None, code=0):
    """Save `text` as train.py and record it into run.h5. `options` go to `run`, `args` to the script."""
    script = write_script(folder, text)
    done = memviewer("run", "-o", "run.h5", *options, script.name, *args, cwd=folder, env=env, code=code)
    return Recording(Path(folder, "run.h5"), script, done)


def wait_until(condition, seconds=PATIENCE):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true within {seconds} s"
        time.sleep(0.02)
    return value
