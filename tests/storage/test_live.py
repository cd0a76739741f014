import os
import signal
import subprocess
import sys

import h5py

from memviewer.store import open_run
from recorder.launch.writer_process import start_writer
from tests.support.cli import wait_until
from tests.support.journals import Loop, checked_steps, signal_writer


def follow(run, steps):
    """Refresh until the run has these steps, checking every row each time."""
    wait_until(lambda: (run.refresh(), checked_steps(run))[1] >= steps)


def test_a_reader_follows_from_before_the_file_exists_until_after_the_repack(tmp_path):
    with Loop(tmp_path / "run.h5", pause=0.0001) as loop, open_run(loop.advance(1).output) as run:
        follow(run, 10_000)
        assert run.live and run.processes()[0].ended == "running"
        loop.stop()
        assert run.refresh() and not run.live and not run.refresh()
        assert checked_steps(run) == run.processes()[0].steps == loop.steps
        assert (run.processes()[0].ended, run.warnings) == ("exit", [])
        with h5py.File(loop.output) as file:
            assert file["steps"].compression == "gzip"


def test_two_readers_in_one_process_both_read_right(tmp_path):
    with Loop(tmp_path / "run.h5", pause=0.0001) as loop:
        with open_run(loop.advance(1).output) as one, open_run(loop.output) as other:
            for steps in (2000, 5000, 9000):
                follow(one, steps)
                follow(other, steps + 1000)
        loop.stop()


def test_a_reader_goes_on_from_the_journals_when_the_writer_dies(tmp_path):
    with Loop(tmp_path / "run.h5", pause=0.0002) as loop, open_run(loop.advance(1).output) as run:
        follow(run, 100)
        signal_writer(loop.output, signal.SIGKILL)
        follow(run, loop.steps + 5000)
        assert run.live and "cut short" in run.warnings[0]
        loop.process.kill()
        wait_until(lambda: run.refresh() and not run.live)
        assert checked_steps(run) - loop.steps in (0, 1)


def test_a_reader_keeps_its_run_when_the_next_takes_the_name(tmp_path):
    with Loop(tmp_path / "run.h5") as first, open_run(first.advance(100).output) as run:
        first.stop()
        with Loop(first.output, steps=3) as second:
            second.process.wait()
        run.refresh()
        assert (checked_steps(run), run.live) == (first.steps, False)


def test_a_process_and_its_children_are_watched_from_outside(tmp_path):
    program = "import os, sys; held = os.fork() or b'x' * 50_000_000; sys.stdin.read(); os._exit(3)"
    writer = start_writer(tmp_path / "run.h5")
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as target:
        writer.watch(target.pid)
        with open_run(writer.output) as run:
            wait_until(
                lambda: run.refresh() and run.series("watch", "private_bytes", 1).high.max(initial=0) > 5e7
            )
            target.stdin.close()
            writer.report_exit(target.pid, target.wait())
            writer.finish()
            run.refresh()
            main, child = run.processes()
            assert (main.pid, main.role, main.parent_pid, main.ended) == (
                target.pid,
                "main",
                os.getpid(),
                "exit",
            )
            assert (child.role, child.parent_pid) == ("child", target.pid)
            assert 3 in run.table("endings", 0)["code"]
            last = run.table("watch", 1)[-1]
            assert 0 < last["available_bytes"] < last["limit_bytes"] and last["threads"] == 1
