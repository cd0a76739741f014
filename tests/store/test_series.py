"""Series from zoom levels, against the same questions put to the plain rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memviewer.store import open_run
from memviewer.store.core.run import Run
from recorder.storage.rows import unknown_rows
from tests.support.synthetic import BEGAN, Synthetic, write_recording

pytestmark = pytest.mark.full

ROWS = 300_000
RESTART = BEGAN + 50_000.5


@pytest.fixture(scope="module", params=[True, False], ids=["finished", "killed"])
def run(request, tmp_path_factory):
    """Dense and rare series, unknown values, and a process 1 whose count starts again late."""
    random = np.random.default_rng(0)
    with Synthetic(path := tmp_path_factory.mktemp("series") / "run.h5", request.param) as made:
        for process in range(3):
            made.add_process(process)
        made.batch.add("step_sources", [{"process": 1, "time": RESTART, "source": "explicit"}])
        rows = unknown_rows("metrics", ROWS)
        rows["process"] = random.choice(3, ROWS, p=[0.6, 0.399, 0.001])
        rows["name"] = random.choice([made.batch.text("loss"), made.batch.text("rare")], ROWS, p=[0.99, 0.01])
        rows["time"], rows["step"] = BEGAN + np.arange(ROWS), np.arange(ROWS) // 2
        rows["step"][(rows["process"] == 1) & (rows["time"] > RESTART)] -= 25_000
        rows["value"] = np.where(random.random(ROWS) < 0.3, np.nan, random.normal(size=ROWS))
        steps = unknown_rows("steps", ROWS)
        for name in ("process", "step", "time"):
            steps[name] = rows[name]
        steps["rss"] = np.where(random.random(ROWS) < 0.9, -1, random.integers(0, 1 << 40, ROWS))
        for part in np.split(np.arange(ROWS), np.sort(random.integers(0, ROWS, 30))):
            made.batch.extend("metrics", rows[part])
            made.batch.extend("steps", steps[part])
            made.commit()
    with open_run(path) as run:
        yield run


@settings(max_examples=40)
@given(
    st.sampled_from([("steps", "rss", None), ("metrics", "value", "loss"), ("metrics", "value", "rare")]),
    st.integers(0, 3),
    st.sampled_from(["step", "time"]),
    st.none() | st.tuples(st.integers(-10, ROWS // 2), st.integers(0, ROWS)),
    st.sampled_from([None, 1, 7, 300, 2000]),
)
def test_extremes_survive_any_zoom(run, what, process, axis, span, points):
    table, column, key = what
    origin = BEGAN if axis == "time" else 0
    between = span and (origin + span[0], origin + span[0] + span[1])
    rows = run.table(table, process)
    wanted = ~np.isnan(rows[column]) if key else rows[column] >= 0
    if key:
        wanted &= np.isin(rows["name"], [n for n in np.unique(rows["name"]) if run.text(n) == key])
    if between:
        wanted &= (rows[axis] >= between[0]) & (rows[axis] <= between[1])
    rows = rows[wanted]

    series = run.series(table, column, process, key, between=between, axis=axis, points=points)
    if points is None or not len(rows):
        assert np.array_equal(series.low, rows[column]) and np.array_equal(series.step, rows["step"])
        return
    assert len(series.low) <= points + 2
    assert (series.low.min(), series.high.max()) == (rows[column].min(), rows[column].max())
    assert (np.diff(getattr(series, axis)) >= 0).all()
    reach = 2 * min(span[1] if span else ROWS, ROWS) / points
    assert abs(getattr(series, axis)[series.high.argmax()] - rows[axis][rows[column].argmax()]) <= reach


def test_rows_before_the_last_source_of_steps_belong_to_step_0(run):
    rows = run.table("steps", 1)
    assert set(rows["step"][rows["time"] < RESTART]) == {0}
    assert run.table("steps", 0)["step"][1000] > 0
    assert [p.steps for p in run.processes()] == [run.table("steps", n)["step"][-1] for n in range(3)]
    assert run.processes()[1].step_source == "explicit"


def test_keys_are_found_however_rare(run):
    assert (run.keys("metrics", 0), run.keys("metrics", 7)) == (["loss", "rare"], [])


def test_a_run_without_steps_is_merged_by_time(tmp_path):
    with Synthetic(tmp_path / "run.h5") as made:
        made.batch.add("steps", [{"process": 0, "step": 0, "time": BEGAN + i, "rss": i} for i in range(9000)])
    with open_run(made.path) as run:
        assert 90 <= len(run.series("steps", "rss", 0, points=100).time) <= 102


class Counting:
    def __init__(self, tables):
        self.length, self.live, self._tables, self.rows = tables.length, False, tables, 0

    def read(self, *arguments):
        self.rows += len(rows := self._tables.read(*arguments))
        return rows


def test_a_first_look_reads_a_small_part_of_a_long_run(tmp_path):
    with open_run(write_recording(tmp_path / "run.h5", 600_000, spike=345_678)) as opened:
        run = Run(tables := Counting(opened.tables), "counted")
        series = run.series("steps", "rss", 0, points=1000)
        assert run.processes()[0].steps == 600_000
    assert abs(series.step[series.high.argmax()] - 345_678) < 1200
    assert tables.rows < 30_000
    assert (tmp_path / "run.h5").stat().st_size < 40 * 600_000


def test_thousands_of_short_lived_processes_keep_their_own_rows(tmp_path):
    with Synthetic(tmp_path / "run.h5") as made:
        for process in range(2000):
            made.add_process(process, role="child")
        steps = ({"process": n // 5, "step": n % 5 + 1, "time": BEGAN + n, "rss": n} for n in range(10_000))
        made.batch.add("steps", steps)
        made.batch.add("storages", ({"process": n // 5, "sample": n % 2, "bytes": n} for n in range(10_000)))
    with open_run(made.path) as run:
        assert [process.steps for process in run.processes()] == [5] * 2000
        assert run.series("steps", "rss", 819).low.tolist() == [4095, 4096, 4097, 4098, 4099]
        assert run.sample_rows("storages", 819, 1)["bytes"].tolist() == [4095, 4097, 4099]
