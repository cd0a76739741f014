import itertools
import os
import signal

import h5py
import pytest

from memviewer.store import open_run
from memviewer.store.local.recording import recover
from recorder.journal import spool
from tests.support.cli import execute, memviewer, refusal, report, wait_until
from tests.support.journals import MOMENTS, VICTIMS, Loop, checked_steps, kill_at_random, signal_writer

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("moment", "victim"), list(itertools.product(MOMENTS, VICTIMS)))
def test_a_kill_loses_no_step(tmp_path, moment, victim):
    kill_at_random(tmp_path, MOMENTS.index(moment) * 3 + VICTIMS.index(victim), moment, victim)


def kill_both(output):
    with Loop(output) as loop:
        wait_until(output.exists)
        loop.advance(500)
        signal_writer(output, signal.SIGKILL)
    # A dying process may close its pipes before it lets go of its lock.
    wait_until(lambda: not spool.writer_is_alive(spool.claim_of(str(output))))
    return loop.steps


def test_recover_makes_a_killed_recording_plain(tmp_path):
    steps = kill_both(output := tmp_path / "run.h5")
    told = report(output)
    assert told["ended"] == "killed"
    (finding,) = (finding for finding in told["findings"] if finding["kind"] == "killed")
    assert "memory limit of" in finding["summary"]

    assert "is recovered" in memviewer("recover", output).stdout
    with h5py.File(output) as file:
        assert file["steps"][-1]["step"] - steps in (0, 1)
    execute("h5dump", "-d", "steps", output)
    assert [path.name for path in tmp_path.iterdir()] == ["run.h5"]
    assert "was complete already" in memviewer("recover", output).stdout


def test_a_killed_recording_is_moved_aside_with_its_journals(tmp_path):
    steps = kill_both(output := tmp_path / "run.h5")
    with Loop(output, steps=5) as loop:
        assert loop.process.wait() == 0
    with open_run(tmp_path / "run.1.h5") as old, open_run(output) as new:
        assert checked_steps(old) >= steps
        assert checked_steps(new) == 5


def test_a_killed_file_without_its_journals_says_so(tmp_path):
    kill_both(tmp_path / "run.h5")
    with open_run((tmp_path / "run.h5").rename(tmp_path / "copy.h5")) as run:
        checked_steps(run)
        assert run.warnings[0].endswith(f"ago. The rest is in {os.uname().nodename}:{tmp_path}/run.h5.")


def test_a_live_recording_is_not_recovered(tmp_path):
    with Loop(output := tmp_path / "run.h5") as loop:
        wait_until(output.exists)
        assert "still being recorded" in refusal("recover", output)
        signal_writer(output, signal.SIGKILL)
        assert "still being recorded" in refusal("recover", output)
        loop.stop()
    with open_run(output) as run:
        assert checked_steps(run) == loop.steps


def test_a_killed_recording_of_the_first_release_opens_and_is_recovered(tmp_path):
    steps = kill_both(output := tmp_path / "run.h5")
    (tmp_path / "run.h5.journal" / "live").rename(output)  # where that release kept it
    for _ in ("as it was left", "recovered"):
        with open_run(output) as run:
            assert checked_steps(run) >= steps and not len(run.table("gaps"))
        recover(str(output))
    assert [path.name for path in tmp_path.iterdir()] == ["run.h5"]
