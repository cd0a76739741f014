"""Steps that the native hook records by itself are recorded as those that pass through Python."""

import json

import numpy as np
import pytest

from memviewer.store import open_run
from tests.support.cli import python, record, write_script

STEPS = 3000

# At step n the program keeps 64 * (n % 7) bytes, after it has briefly had 1024 * (n % 5) more.
LOOPS = """
    import json, os, sys, threading, time, torch, torch._dynamo
    from recorder import Recorder

    def new(kind=torch.optim.SGD):
        return kind([torch.zeros(1, requires_grad=True)], 0.1)

    def sizes(rec, between=lambda step: None):
        optimizer = new()
        for step in range(1, 3001):
            kept = None
            kept = torch.empty(64 * (step % 7), dtype=torch.uint8)
            torch.empty(1024 * (step % 5), dtype=torch.uint8)
            optimizer.step()
            between(step)

    def interrupted(rec):
        def between(step):
            if step % 701 == 0:
                with rec.phase("evaluation"):
                    time.sleep(0.8 * (step == 1402))
            if step == 1000:
                os.closerange(700, 800)
            if step == 2000:
                (os.fork() == 0 and os._exit(0)) or os.wait()
        sizes(rec, between)

    def critic_twice_as_often(rec):
        actor, critic = new(), new()
        for step in range(3000):
            actor.step()
            for _ in range(1 + step % 2):
                critic.step()

    def second_stage(rec):
        for optimizer in (first := new(), new()):
            for _ in range(1500):
                optimizer.step()

    def subclass(rec):
        class Clipped(torch.optim.SGD):
            def step(self):
                super().step()
        new()
        optimizer = new(Clipped)
        for _ in range(3000):
            optimizer.step()

    def marked_later(rec):
        optimizer = new()
        for step in range(3500):
            optimizer.step()
            if step >= 500:
                rec.step()

    def threads(rec):
        optimizer = new()
        for _ in range(6):
            thread = threading.Thread(target=lambda: [optimizer.step() for _ in range(500)])
            thread.start()
            thread.join()

    fast = {}
    for loop in (sizes, interrupted, critic_twice_as_often, second_stage, subclass, marked_later, threads):
        with Recorder(loop.__name__ + ".h5") as rec:
            loop(rec)
            fast[loop.__name__] = sys._memviewer_session.loop.fast_path.steps()[0]
    print(json.dumps(fast))
"""

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """The folder of the recordings, and how many steps of each the hook took."""
    folder = tmp_path_factory.mktemp("fast")
    return folder, json.loads(python(write_script(folder, LOOPS), cwd=folder).stdout)


def step_rows(run):
    rows = run.table("steps", 0)
    return rows[np.unique(rows["step"], return_index=True)[1]][-STEPS:]


@pytest.mark.parametrize(
    "name", ["sizes", "interrupted", "critic_twice_as_often", "subclass", "marked_later", "threads"]
)
def test_each_step_has_one_row(loops, name):
    folder, fast = loops
    with open_run(str(folder / f"{name}.h5")) as run:
        rows = run.table("steps", 0)
    ended = rows[np.isfinite(rows["duration"]) & (rows["step"] > 0)]
    assert ended["step"].tolist() == list(range(2, STEPS + 1))
    assert (np.diff(rows["time"]) >= 0).all()
    assert (fast[name] > 0) == (name != "subclass")


def test_a_second_optimizer_takes_over_and_no_step_is_lost(loops):
    folder, fast = loops
    with open_run(str(folder / "second_stage.h5")) as run:
        assert run.processes()[0].steps == STEPS
    assert fast["second_stage"] > STEPS / 2


@pytest.mark.parametrize("name", ["sizes", "interrupted"])
def test_live_bytes_and_their_peak_are_those_of_the_step(loops, name):
    folder, fast = loops
    with open_run(str(folder / f"{name}.h5")) as run:
        rows = step_rows(run)[100:]
    assert fast[name] > STEPS / 2
    step = rows["step"]
    (base,) = set(rows["tensor_bytes"] - 64 * (step % 7))
    peaks = np.maximum(64 * ((step - 1) % 7), 64 * (step % 7) + 1024 * (step % 5))
    assert (rows["tensor_peak_bytes"] - base).tolist() == peaks.tolist()


def test_phases_and_pauses_are_at_their_steps(loops):
    with open_run(str(loops[0] / "interrupted.h5")) as run:
        phases, rows = run.table("phases"), step_rows(run)
    assert phases["step"].tolist() == [701, 701, 1402, 1402, 2103, 2103, 2804, 2804]
    assert rows["duration"][rows["step"] == 1403] >= 0.8
    assert (rows["duration"][1:] <= np.diff(rows["time"]) + 1e-5).all()


KILLED = """
    import os, sys, torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    taken, steps = sys._memviewer_session.loop.fast_path.steps, 0
    while taken()[0] < 1000:
        optimizer.step()
        steps += 1
    print(steps, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_a_kill_right_after_a_fast_step_does_not_lose_it(tmp_path):
    recording = record(tmp_path, KILLED, code=None)
    with open_run(str(recording.path)) as run:
        assert run.processes()[0].steps == int(recording.done.stdout)
