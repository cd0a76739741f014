"""Real journals and writers, fed by a loop that needs no torch and whose rows are known."""

import mmap
import os
import random
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from memviewer.store import open_run
from memviewer.store.local.recording import recover
from recorder.journal import spool
from tests.support.cli import environment, wait_until

LOOP = """
import mmap, os, sys, time
from recorder.journal import Journal, appending
from recorder.launch.writer_process import start_writer

output, steps, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
with open(sys.argv[4], "r+b") as file:
    shared = mmap.mmap(file.fileno(), 16)  # steps done; an order to stop
done = memoryview(shared).cast("q")  # struct.pack_into writes zeros first, and a kill could leave those
appending.SEGMENT_BYTES = 20_000
appending.BACKLOG_BYTES = int(os.environ.get("BACKLOG", appending.BACKLOG_BYTES))
appending.RETRY_SECONDS = 0.05
writer = start_writer(output)
journal = Journal(writer.spool, lambda message: print("memviewer:", message, file=sys.stderr))
me = {"time": time.time(), "pid": os.getpid(), "role": "main", "rank": int(os.environ.get("RANK", -1))}
journal.write({"processes": [me]})
add = journal.packer("steps", ["step", "time", "rss"])
for step in range(1, steps + 1):
    if step % 50 == 0:
        journal.write({"phases": [{"step": step, "name": f"phase {step}"}]})
    add(step, time.time(), step * 7)
    done[0] = step
    if shared[8]:
        break
    if step % 10 == 0:
        time.sleep(pause * 10)
journal.write({"endings": [{"time": time.time(), "how": "exit"}]})
journal.close()
writer.finish()
"""


class Loop:
    """A process that records `rss = 7 * step`, and a phase every 50 steps."""

    def __init__(self, output, steps=10**9, pause=0.001, env=None, **how):
        self.output = str(output)
        counter = os.memfd_create("steps")
        os.ftruncate(counter, 16)
        self._shared = mmap.mmap(counter, 16)
        command = [sys.executable, "-c", LOOP, self.output, str(steps), str(pause), f"/dev/fd/{counter}"]
        how = {"pass_fds": [counter], "stderr": subprocess.PIPE, "text": True, **how}
        self.process = subprocess.Popen(command, env=environment(**(env or {})), **how)
        os.close(counter)

    @property
    def steps(self):
        """Those whose row has been handed to the journal."""
        return struct.unpack_from("q", self._shared)[0]

    def advance(self, steps=100):
        goal = self.steps + steps
        wait_until(lambda: self.steps >= goal)
        return self

    def ask_to_stop(self):
        self._shared[8] = 1

    def stop(self):
        """Let it end in good order, and return its lines of stderr."""
        self.ask_to_stop()
        _, errors = self.process.communicate(timeout=120)
        assert self.process.returncode == 0, errors
        return errors.splitlines()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.communicate(timeout=120)  # the writer holds the pipe too, so this waits for it


def writers_of(output):
    """The writer processes of a recording that a test has started in a folder of its own."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if words[-2:] == ["follow", str(output)] and words[0] != "/bin/sh":
                found.append(process)
    return found


def signal_writer(output, number):
    for writer in writers_of(output):
        with suppress(psutil.NoSuchProcess):
            writer.send_signal(number)


def checked_steps(run, process=0):
    """How many steps of a `Loop` the run holds, having checked that each is right and none is missing."""
    rows, phases = run.table("steps", process), run.table("phases", process)
    assert np.array_equal(rows["step"], np.arange(1, len(rows) + 1))
    assert np.array_equal(rows["rss"], rows["step"] * 7)
    assert np.array_equal(run.series("steps", "rss", process).low, rows["rss"])
    names = [f"phase {step}" for step in range(50, len(rows) + 2, 50)]
    assert [run.text(name) for name in phases["name"]] in (names, names[: len(rows) // 50])
    return len(rows)


MOMENTS = ("start", "creation", "running", "repack")
VICTIMS = ("trainer", "writer", "both")


def kill_at_random(folder, seed, moment, victim):
    """Kill, check the recording before and after `recover`, and say in what state the kill left it."""
    chance, output = random.Random(seed), Path(folder, f"{seed}.h5")
    claim = Path(spool.claim_of(str(output)))
    with Loop(output, steps=20_000 if moment == "repack" else 10**9, pause=0.00005) as loop:
        loop.advance(1)
        (writer,) = wait_until(lambda: writers_of(output))
        if moment in ("creation", "repack"):
            draft = claim / ("live.new" if moment == "creation" else "finished")
            while not (draft.exists() or (output.exists() if moment == "creation" else not claim.exists())):
                time.sleep(0.0005)
        elif moment == "running":
            wait_until(output.exists)
        time.sleep(
            chance.uniform(0, {"start": 0.1, "creation": 0.015, "running": 0.6, "repack": 0.02}[moment])
        )
        if victim != "trainer":
            with suppress(psutil.NoSuchProcess):
                writer.send_signal(signal.SIGKILL)
        state = (
            "finished" if not claim.exists() else "live file" if (claim / "live").exists() else "no file yet"
        )
        state = "half repacked" if (claim / "finished").exists() else state
        if victim == "writer":
            loop.stop()
    wait_until(lambda: not spool.writer_is_alive(str(claim)))  # a dying process may close its pipes first
    with open_run(output) as run:
        assert checked_steps(run) - loop.steps in (0, 1), (checked_steps(run), loop.steps)
        assert not run.live
        (ended,) = (process.ended for process in run.processes())
        assert ended in (
            ("exit", "killed") if moment == "repack" else ("exit" if victim == "writer" else "killed",)
        )
    recover(str(output))
    with open_run(output) as run:
        assert checked_steps(run) - loop.steps in (0, 1), (checked_steps(run), loop.steps)
        assert (run.warnings, run.processes()[0].ended) == ([], ended)
    assert not claim.exists() and not writers_of(output)
    return state
