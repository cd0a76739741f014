"""Under `memviewer run` a program behaves as it does under `python`."""

import os
import signal
import subprocess
import sys

import h5py
import psutil
import pytest

from memviewer.store import open_run
from tests.support.cli import (
    MEMVIEWER,
    environment,
    memviewer,
    python,
    record,
    refusal,
    wait_until,
    write_script,
)
from tests.support.journals import writers_of


def endings(path):
    with open_run(path) as run:
        assert run.warnings == [] and not run.live
        return [process.ended for process in run.processes()]


@pytest.mark.parametrize("program", [["show.py"], ["-m", "show"]], ids=["script", "module"])
def test_arguments_input_and_output_pass_through(tmp_path, program):
    write_script(tmp_path, "import sys; print(sys.argv, __name__, sys.path[0], input())", "show.py")
    words = [*program, "-o", "x", "--", "--l", "-m", "two words", "--help"]
    how = {"cwd": tmp_path, "input": "typed\n"}
    assert memviewer("run", "-o", "new folder/ü.h5", *words, **how).stdout == python(*words, **how).stdout
    assert endings(tmp_path / "new folder" / "ü.h5") == ["exit"]


def test_a_script_that_raises_keeps_its_traceback_and_leaves_a_whole_recording(tmp_path):
    recording = record(tmp_path, "def main():\n    raise KeyError('lost')\nmain()", code=1)
    assert recording.done.stderr.startswith(python("train.py", cwd=tmp_path, code=1).stderr)
    assert endings(recording.path) == ["exception"]
    assert sorted(os.listdir(tmp_path)) == ["run.h5", "train.py"]


@pytest.mark.parametrize(
    ("ending", "code", "ended", "words"),
    [
        ("os._exit(7)", 7, ["exit"], ""),
        ("os.kill(os.getpid(), 9)", -9, ["killed"], "SIGKILL"),
        ("os.execv(sys.executable, [sys.executable, '-c', 'raise SystemExit(4)'])", 4, ["exit", "exit"], ""),
        ("os.execv('/bin/sh', ['sh', '-c', 'exit 5'])", 5, ["exit"], ""),
        ("os.fork() or sys.exit(3); os.wait(); h5py.File('own.h5', 'w')['x'] = 1", 0, ["exit", "exit"], ""),
    ],
    ids=["_exit", "SIGKILL", "exec python", "exec shell", "a child's exit, and own h5py"],
)
def test_unusual_endings_keep_their_code_and_are_recorded(tmp_path, ending, code, ended, words):
    recording = record(tmp_path, f"import os, sys{', h5py' * ('h5py' in ending)}\n{ending}", code=code)
    assert words in recording.done.stderr and "Traceback" not in recording.done.stderr
    assert set(endings(recording.path)) == set(ended) and len(endings(recording.path)) <= len(ended)
    with h5py.File(recording.path) as file:
        assert abs(code) in [*file["endings"]["code"], *file["endings"]["signal"]]
    wait_until(lambda: not writers_of(recording.path))


def start(folder, text):
    """In a process group of its own, as a shell starts a job. The script prints a line when it is ready."""
    command = [*MEMVIEWER, "run", write_script(folder, text)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    job = subprocess.Popen(command, cwd=folder, env=environment(), start_new_session=True, **pipes)
    assert job.stdout.readline() == "ready\n"
    return job


def test_a_handler_gets_each_signal_once_whether_it_was_sent_to_us_or_to_the_job(tmp_path):
    script = """
        import os, select, signal
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: os.write(1, b"%d\\n" % number))
        print("ready", flush=True)
        # Python handles a signal that comes just before a blocking call only when that call returns.
        while not select.select([0], [], [], 0.01)[0]:
            pass
    """
    with start(tmp_path, script) as job:
        # A second SIGINT, passed on by mistake, would arrive before the SIGUSR1.
        for send, number in [
            (os.killpg, signal.SIGINT),
            (os.kill, signal.SIGUSR1),
            (os.kill, signal.SIGTERM),
        ]:
            send(job.pid, number)
            assert job.stdout.readline() == f"{number:d}\n"
        assert job.communicate(timeout=120)[0] == "" and job.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="addresses a thread by its id")
def test_a_signal_that_does_not_interrupt_our_wait_is_passed_on(tmp_path):
    with start(tmp_path, "import time\nprint('ready', flush=True)\ntime.sleep(30)") as job:
        others = wait_until(lambda: {thread.id for thread in psutil.Process(job.pid).threads()} - {job.pid})
        os.kill(others.pop(), signal.SIGTERM)
        job.communicate(timeout=120)
    assert job.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("send", "number", "ended"),
    [
        (os.killpg, signal.SIGINT, "exception"),
        (os.kill, signal.SIGTERM, "killed"),
        (os.kill, signal.SIGKILL, "killed"),
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGKILL"],
)
def test_a_fatal_signal_ends_the_program_and_us_alike(tmp_path, send, number, ended):
    with start(tmp_path, "import time\nprint('ready', flush=True)\nwhile True: time.sleep(0.01)") as job:
        send(job.pid, number)
        _, errors = job.communicate(timeout=120)
    assert job.returncode == -number
    assert errors.count("Traceback") == (number == signal.SIGINT)
    assert endings(tmp_path / "run.h5") in ([ended], ["unknown"] if number == signal.SIGKILL else None)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "there is no script missing.py"),
        (["--", "no-such-launcher", "train.py"], "there is no script or command no-such-launcher"),
        (["notes.ipynb"], "Recorder().start()"),
        (["--python", sys.executable, "sh", "-c", "true"], "chooses its own interpreter"),
        (["--python", "nowhere/python", "train.py"], "no such program"),
        (["--trace-steps", "9:3", "train.py"], "as in 100:110"),
        (["-o", ".", "train.py"], "give the name of a file"),
        (["-o", os.devnull, "train.py"], "not an ordinary file"),
        (["-o", "train.py/run.h5", "train.py"], "not a folder"),
        (["-o", "train.py", "train.py"], "the script itself"),
        *[(["-o", "/proc/run.h5", "train.py"], "cannot record to /proc/run.h5")] * (sys.platform == "linux"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_touched(tmp_path, words, cause):
    write_script(tmp_path, "open('ran', 'w')")
    (tmp_path / "run.h5").write_text("old")
    assert cause in refusal("run", *words, cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["run.h5", "train.py"]
