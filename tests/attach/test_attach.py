"""Attaching without injection."""

import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from memviewer.attach import injection
from memviewer.common.errors import MemviewerError
from memviewer.store import open_run
from memviewer.store.control import can_sample, request_sample
from recorder.launch import control
from tests.support.cli import MEMVIEWER, memviewer, refusal, wait_until
from tests.support.targets import attached, running

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

IDLE = "ready()\nwhile wanted(): time.sleep(0.01)\n"
RECORDED = (*MEMVIEWER, "run", "-o", "job.h5")
NOBODY = 65534


def followed(path):
    wait_until(path.with_name(f"{path.name}.journal").exists)
    run = open_run(path)
    wait_until(lambda: (run.refresh(), run.processes())[1])
    return run


def labels(run):
    run.refresh()
    return [run.text(label) for label in run.table("samples")["label"] if label]


def test_any_process_and_its_children_are_watched_from_outside(tmp_path):
    text = """
        if not (child := os.fork()):
            held = b"x" * (80 << 20)
            ready()
        while wanted(): time.sleep(0.01)
        if child: os.wait()
    """
    with running(tmp_path, text) as target, attached(target) as attach:
        attach.wait_for("--inject would add")
        with followed(tmp_path / "run.h5") as run:
            wait_until(lambda: (run.refresh(), len(run.series("watch", "private_bytes", 1).high))[1])
            assert not can_sample(run)
        attach.detach()
        target.finish()
    with open_run(tmp_path / "run.h5") as run:
        parent, child = run.processes()
        assert (parent.pid, child.parent_pid, child.role) == (target.pid, target.pid, "child")
        sizes = [run.series("watch", "private_bytes", p.index).high.max() for p in (parent, child)]
    assert f"(pid {child.pid})" in attach.said.partition("as seen from outside")[2]
    assert sizes[0] < 40 << 20 and 80 << 20 < sizes[1] < 120 << 20


def test_the_list_shows_memory_and_who_is_recorded(tmp_path):
    with (
        running(tmp_path / "a", "held = b'x' * (200 << 20)\n" + IDLE) as plain,
        running(tmp_path / "b", IDLE, RECORDED) as launcher,
    ):
        (recorded,) = (p for p in psutil.Process(launcher.pid).children() if "train.py" in p.cmdline())
        rows = {row[0]: row for row in map(str.split, memviewer("attach").stdout.splitlines()) if row}
        launcher.finish()
    assert 200 < float(rows[str(plain.pid)][1]) < 240 and "yes" not in rows[str(plain.pid)]
    assert "yes" in rows[str(recorded.pid)] and rows[str(recorded.pid)][-1] == "train.py"
    assert str(launcher.pid) not in rows


def test_a_recorded_process_is_followed_and_takes_a_sample_on_request(tmp_path):
    label = "after eval\n'); ünï"
    with running(tmp_path, IDLE, RECORDED) as launcher, followed(tmp_path / "job.h5") as run:
        for pid in (launcher.pid, run.processes()[0].pid):
            done = memviewer("attach", pid, "--inject", "--no-window", "--duration", 0.1, cwd=tmp_path)
            assert f"being recorded into {tmp_path / 'job.h5'}" in done.stderr
        request_sample(run, label)
        assert wait_until(lambda: labels(run)) == [label]
        launcher.finish()
        wait_until(lambda: (run.refresh(), not run.live)[1])
        with pytest.raises(MemviewerError, match="has ended"):
            request_sample(run, label)
    assert not (tmp_path / "run.h5").exists()


def error_of_another_user(action):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            action()
        except BaseException as error:
            os.write(writing, f"{type(error).__name__}: {error}".encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    with open(reading) as pipe:
        return pipe.read()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_another_user_cannot_control_a_recording():
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        with running(folder, IDLE, RECORDED) as launcher, followed(folder / "job.h5") as run:
            spool, trainer = run.info()["spool"], psutil.Process(run.processes()[0].pid)
            assert "belongs to another user" in error_of_another_user(lambda: request_sample(run, "theirs"))
            assert "PermissionError" in error_of_another_user(lambda: control.request_sample(spool, "theirs"))
            assert "no permission" in error_of_another_user(lambda: injection.check(trainer))
            request_sample(run, "ours")
            assert wait_until(lambda: labels(run)) == ["ours"]
            assert Path(spool, control.REQUESTS).stat().st_mode & 0o777 == 0o600
            launcher.finish()


def test_damaged_requests_are_passed_over(tmp_path):
    requests = control.Requests(str(tmp_path))
    (tmp_path / control.REQUESTS).write_bytes(b'\xff\xfe\n"cut\n' + b"[" * 10_000 + b"\n")
    control.request_sample(str(tmp_path), "x" * 1000)
    assert [label for _ in range(10) if (label := requests.take())] == ["x" * control.LONGEST_LABEL]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["99999999999999999999"], "no process"),
        (["0"], "no process"),
        (["--inject"], "give the PID"),
        ([os.getpid(), "--duration", "nan"], "--duration"),
        ([os.getpid(), "-o", "."], "name of a file"),
    ],
    ids=["huge", "zero", "no pid", "duration", "output"],
)
def test_bad_input_is_refused_in_one_line(tmp_path, words, cause):
    assert cause in refusal("attach", *words, cwd=tmp_path)
