"""Without the GIL, the recorder reads no object that another thread may be changing."""

import shutil

import pytest

from memviewer.store.core.run import Run
from recorder.storage.replay import Replay
from tests.support.cli import ROOT, execute

PYTHON = shutil.which("python3.14t") or shutil.which("python3.13t")
PROGRAM = """
from recorder import session
from recorder.launch.options import Options

recording, kept = session.start(Options(".")), []
for _ in range(20):
    kept.append(bytes(100_000))
    recording.mark_step({})
session.stop()
"""


@pytest.mark.skipif(PYTHON is None, reason="needs a free-threaded Python")
@pytest.mark.parametrize("gil", [0, 1])
def test_objects_are_searched_only_with_the_gil(tmp_path, gil):
    execute(PYTHON, "-B", "-c", PROGRAM, cwd=tmp_path, env={"PYTHONPATH": ROOT, "PYTHON_GIL": gil})
    run = Run(Replay(None, [str(tmp_path)]), "journal")
    assert run.processes()[0].steps == 20
    assert ("global kept" in map(run.text, run.table("holders")["path"])) == bool(gil)
    assert ("holders" in map(run.text, run.table("gaps")["probe"])) != bool(gil)
