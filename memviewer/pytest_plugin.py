"""The marker `no_leaks`. pytest loads this in every run, so it imports nothing more until a test asks."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

import memviewer


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_leaks: record the test with memviewer, and fail if its loop leaks")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if item.get_closest_marker("no_leaks") is None:
        yield
        return
    folder = tempfile.mkdtemp(prefix="memviewer-")
    path = os.path.join(folder, "run.h5")
    with memviewer.Recorder(path):
        outcome = yield
    if not os.listdir(folder):
        item.warn(pytest.PytestWarning("no_leaks checked nothing: this process is being recorded already"))
    elif outcome.excinfo is None and (complaint := _judge(path, str(item.config.rootpath))):
        outcome.force_exception(pytest.fail.Exception(complaint, pytrace=False))
        return
    shutil.rmtree(folder, ignore_errors=True)


def _judge(path: str, project: str) -> str | None:
    done = subprocess.run(
        [sys.executable, "-m", "memviewer", "report", path, "--fail-on", "leak"],
        cwd=project,
        env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        capture_output=True,
        encoding="utf-8",
    )
    return f"{done.stderr}{done.stdout}\nFor the evidence: memviewer open {path}" if done.returncode else None
