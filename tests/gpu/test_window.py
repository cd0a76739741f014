"""The window on a recording of a CUDA program."""

# ruff: noqa: F811  (the imported fixtures are also parameters)

import pytest

pytest.importorskip("PySide6")
pytest.importorskip("pytestqt")

from PySide6.QtCore import QPoint
from PySide6.QtGui import QImage

from memviewer.common.units import format_bytes
from tests.gpu.test_postmortems import VALIDATION
from tests.gui.conftest import qapp, start  # noqa: F401
from tests.gui.programs import FRAGMENTS
from tests.gui.test_layout import assert_fits
from tests.gui.test_wandering import wander
from tests.support.cli import memviewer
from tests.support.gpu import gpu_environment, record_on_gpu

pytestmark = pytest.mark.emulated


def test_a_recording_has_a_ledger_that_adds_up_a_capacity_and_a_mark(start, leak):
    user = start(leak.path, view="ledger")
    assert user.view.subject.device == "cuda:0"
    ruler, (mark,) = user.space.charts.timeline.ruler, [m for m in user.view.subject.marks if m.kind == "oom"]
    user.click(
        ruler, QPoint(round(ruler.to_pixel(user.view.subject.place_of(mark, "step"))) - 1, ruler.height() - 4)
    )
    assert user.view.sample == mark.sample and "global frames" in user.details
    whole = sum(row.values[1] for row in user.panel.parts.rows.rows if row.values[1] != "unknown")
    assert user.readings("device")["Capacity"] == format_bytes(whole)
    assert {"Parameters", "Reusable", "Outside"} <= user.readings("device").keys()
    user.choose(user.space.header.device, "cpu")
    assert (
        user.lane("device").lane.title == "CPU tensors"
        and "Choose one at the top" in user.panel.message.text()
    )


def test_a_leak_that_ends_in_a_failure_leads_to_the_step_that_failed(start, leak):
    user = start(leak.path)
    assert user.verdict.startswith("LEAK frames keeps") and "ran out of memory" in user.verdict
    for key in "1112223334":
        user.press(key)
        assert_fits(user)
    user.click(user.space.verdict.more)
    (failure,) = (one for one in user.space.verdict.menu.actions() if "Out of memory" in one.text())
    user.space.verdict.menu.close()
    failure.trigger()
    user.rest()
    assert user.view.panel == "peak" and user.view.step_cursor == user.view.step.failure
    assert f"train.py:{leak.line('frames.append')}" in user.panel.table.rows.rows[0].values[0]


def test_a_fragmented_pool_opens_on_the_line_that_pins_it(start, tmp_path):
    run = record_on_gpu(tmp_path, FRAGMENTS, env=gpu_environment(), code=1)
    user = start(run.path)
    pins = user.panel.pins
    assert user.view.panel == "fragmentation" and user.verdict.startswith("OOM")
    assert pins.rows.rows[0].values[0].startswith(f"train.py:{run.line('summaries.append')} ")
    user.click_row(pins, pins.rows.rows[0])
    picture = user.panel.view.picture
    sizes = picture.layout.blocks["requested"][list(picture.marked)]
    assert sorted(sizes) == [tokens // 8 * 4096 * 4 for tokens in range(6144, 11_264, 512)]


def test_wandering_through_a_recording(start, leak):
    wander(start(leak.path), seed=1, moves=80)


def test_the_open_command_draws_it(leak, tmp_path):
    done = memviewer("open", leak.path, "--view", "ledger", "--screenshot", path := tmp_path / "window.png")
    assert "Traceback" not in done.stderr
    picture = QImage(str(path))
    colours = {
        picture.pixel(x, y) for x in range(0, picture.width(), 8) for y in range(0, picture.height(), 8)
    }
    assert len(colours) > 50


def test_a_smaller_batch_is_not_advised_when_kept_graphs_fill_the_device(start, tmp_path):
    user = start(record_on_gpu(tmp_path, VALIDATION, code=1).path)
    assert user.view.panel == "peak" and "graphs of earlier passes" in user.verdict
    assert user.space.charts.fit.result.text().startswith("None is advised")
