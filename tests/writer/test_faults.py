"""Whatever happens to the disk or the writer, the program goes on, with one warning."""

import resource
import shutil
import signal
import sys

import numpy as np
import pytest

from memviewer.store import open_run
from recorder.launch import writer_process
from tests.support.cli import ROOT, execute, wait_until
from tests.support.journals import Loop, checked_steps, signal_writer, writers_of

pytestmark = pytest.mark.full


def spool_bytes(output):
    return sum(path.stat().st_size for path in output.with_name("run.h5.journal").glob("[0-9]*"))


def test_a_writer_that_cannot_write_leaves_every_step_in_the_journals(tmp_path):
    def limit():  # writes past it fail, as they do on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))

    with Loop(output := tmp_path / "run.h5", pause=0.00005, preexec_fn=limit) as loop:
        wait_until(output.exists)
        wait_until(lambda: not writers_of(output))
        loop.advance(1000)
        (warning,) = loop.stop()
    assert "File too large" in warning
    with open_run(output) as run:
        assert checked_steps(run) == loop.steps


FULL_DISK = """
import os, sys
from contextlib import suppress
from pathlib import Path
from tests.support.journals import *

with Loop(Path(sys.argv[1], "run.h5"), pause=0.0002) as loop, open_run(loop.advance(1).output) as run:
    read = wait_until(lambda: run.refresh() and checked_steps(run))
    with suppress(OSError):
        Path(sys.argv[1], "filler").write_bytes(bytes(1 << 24))
    # If the journal is the first to find no room, the writer has nothing to write and lives on.
    any(loop.advance(2000) and not writers_of(loop.output) for _ in range(15))
    (warning,) = loop.stop()
assert "No space left" in warning, warning
os.unlink(Path(sys.argv[1], "filler"))
assert recover(loop.output)
with open_run(loop.output) as run:
    steps = run.table("steps")
    assert (steps["rss"] == 7 * steps["step"]).all()
    assert (steps["step"][:read] == np.arange(1, read + 1)).all()
"""


def test_a_really_full_disk_stops_the_journal_and_the_writer_with_one_warning(tmp_path):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or execute(*small, "true", code=None).returncode:
        pytest.skip("this user may not make a private mount")
    execute(*small, sys.executable, "-c", FULL_DISK, tmp_path, cwd=ROOT)


def test_a_dead_writer_leaves_a_bounded_journal_that_finish_completes(tmp_path):
    with Loop(output := tmp_path / "run.h5", pause=0.0001, env={"BACKLOG": 300_000}) as loop:
        wait_until(output.exists)
        signal_writer(output, signal.SIGKILL)
        loop.advance(12_000)
        assert 300_000 <= spool_bytes(output) < 350_000
        (warning,) = loop.stop()
    assert "the writer process has stopped" in warning
    with open_run(output) as run:
        assert 5000 < run.processes()[0].steps < loop.steps
        assert run.warnings == []


def test_recording_resumes_after_a_stalled_writer_and_marks_the_gap(tmp_path):
    with (
        Loop(output := tmp_path / "run.h5", pause=0.0001, env={"BACKLOG": 300_000}) as loop,
        open_live(loop) as run,
    ):
        signal_writer(output, signal.SIGSTOP)
        try:
            loop.advance(12_000)
        finally:
            signal_writer(output, signal.SIGCONT)
        resumed = loop.steps
        wait_until(lambda: run.refresh() and run.processes()[0].steps > resumed)
        assert len(loop.stop()) == 1
        run.refresh()
        assert np.diff(run.table("steps")["step"]).max() > 1
        assert {run.text(probe) for probe in run.table("gaps")["probe"]} == {"journal"}


def open_live(loop):
    return open_run(loop.advance(1).output)


def test_finish_does_not_wait_for_ever_for_a_stalled_writer(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(writer_process, "STALL_SECONDS", 0.3)
    writer = writer_process.start_writer(output := tmp_path / "run.h5")
    wait_until(output.exists)
    signal_writer(output, signal.SIGSTOP)
    try:
        writer.finish()
    finally:
        signal_writer(output, signal.SIGCONT)
    assert "stalled" in capfd.readouterr().err
    wait_until(lambda: not writers_of(output))
    assert [path.name for path in tmp_path.iterdir()] == ["run.h5"]


def test_a_file_that_is_put_in_place_of_ours_keeps_the_name(tmp_path):
    with Loop(output := tmp_path / "run.h5") as loop:
        wait_until(output.exists)
        output.unlink()
        output.write_text("precious")
        assert len(loop.stop()) == 1
    assert output.read_text() == "precious"
    with open_run(tmp_path / "run-2.h5") as run:
        assert checked_steps(run) == loop.steps


def test_the_writer_outlasts_a_signal_to_the_whole_job(tmp_path):
    with Loop(output := tmp_path / "run.h5") as loop:
        wait_until(output.exists)
        signal_writer(output, signal.SIGTERM)
        loop.process.terminate()
    with open_run(output) as run:
        assert run.warnings == []
        assert run.table("endings")["signal"].tolist() in (
            [signal.SIGTERM],
            [-1],
        )  # an old kernel may not tell
