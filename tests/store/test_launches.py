"""Which files open as one run."""

import numpy as np
import pytest

from memviewer.store import open_run, open_runs
from recorder.format import Frame
from tests.support.cli import wait_until
from tests.support.journals import Loop, checked_steps
from tests.support.synthetic import BEGAN, Synthetic


def machine(path, ranks, began=BEGAN, port="29500"):
    with Synthetic(path) as made:
        made.batch.add("info", [{"process": -1, "key": "host", "value": path.stem}])
        for process, rank in enumerate(ranks):
            me, stack = (
                {"process": process},
                (Frame(f"{path.stem}.py", 1, "f", True), Frame("main.py", 2, "", True)),
            )
            made.add_process(process, rank=rank, time=began)
            made.batch.add("info", [{**me, "key": "env.MASTER_PORT", "value": port}])
            made.batch.add("storages", [{**me, "sample": 0, "device": "cpu", "bytes": rank, "stack": stack}])
            rows = [
                {**me, "step": n, "time": began + n, "name": f"m{rank}", "value": rank} for n in range(1, 61)
            ]
            made.batch.add("metrics", rows)
            made.batch.add("steps", rows)
    return path


def test_the_machines_of_a_launch_open_as_one_run(tmp_path):
    machine(tmp_path / "a.h5", [2, 3])
    machine(tmp_path / "b.h5", [0, 1], BEGAN + 2)
    with open_run(tmp_path) as run:
        assert [(p.index, p.rank, p.steps) for p in run.processes()] == [(n, n, 60) for n in range(4)]
        assert [run.info(n)["host"] for n in (-1, 1, 2)] == ["b, a", "b", "a"]
        assert run.keys("metrics", 3) == ["m3"]
        assert set(run.series("metrics", "value", 3, "m3").low) == {3}
        (row,) = run.sample_rows("storages", 2, 0)
        assert (row["bytes"], [frame.file for frame in run.stack(row["stack"])]) == (2, ["a.py", "main.py"])
        assert len(np.unique(run.table("storages")["device"])) == 1
        assert np.array_equal(run.rows("metrics", 110, 130), run.table("metrics")[110:130])


@pytest.mark.parametrize(
    "other",
    [{"ranks": [0]}, {"ranks": [None]}, {"ranks": [1], "began": BEGAN + 600}, {"ranks": [1], "port": "1234"}],
    ids=["same rank", "no rank", "later", "other settings"],
)
def test_unrelated_runs_stay_apart(tmp_path, other):
    runs = open_runs([machine(tmp_path / "z.h5", [0]), machine(tmp_path / "a.h5", **other)])
    assert [run.name for run in runs] == [str(tmp_path / "z.h5"), str(tmp_path / "a.h5")]
    for run in runs:
        run.close()


def test_live_files_are_followed_together(tmp_path):
    def has_rank(loop):
        with open_run(loop.advance(1).output) as run:
            return run.processes()

    with Loop(tmp_path / "a.h5", env={"RANK": 0}) as one, Loop(tmp_path / "b.h5", env={"RANK": 1}) as other:
        wait_until(lambda: has_rank(one) and has_rank(other))
        with open_run(tmp_path) as run:
            one.advance(300).stop()
            assert run.refresh() and run.live
            other.advance(300).stop()
            assert run.refresh() and not run.live
            assert [checked_steps(run, n) for n in (0, 1)] == [one.steps, other.steps]
