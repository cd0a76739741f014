import shutil

import pytest

from memviewer.common.units import format_bytes
from tests.gui.programs import LEAKS, WORDS

pytestmark = pytest.mark.full


def test_compare_says_that_the_leak_is_gone_and_shows_it_on_a_click(start, recordings):
    user = start(recordings["retained-graph"], recordings["repaired"], compare=True)
    assert user.view.panel == "compare" and user.verdict.startswith("FIXED") and "1 leak gone" in user.verdict
    assert "repaired.h5" in user.readings("growth")
    assert user.row(user.panel.changes, "activation").values[3] < -20 * LEAKS["retained-graph"][1]
    user.click_row(user.panel.findings, user.row(user.panel.findings, "gone"))
    assert user.view.subject.run.name == "retained-graph.h5" and "global kept" in user.details
    user.click(user.panel.swap)
    assert user.verdict.startswith("NEW LEAK")
    user.press("Ctrl+Shift+C")
    assert "NEW LEAK" in user.clipboard


def test_a_leak_in_a_worker_is_compared_with_the_same_worker_of_the_other_run(start, in_workers, tmp_path):
    path = in_workers["python-heap"]
    user = start(path, shutil.copy(path, tmp_path / "again.h5"), compare=True)
    assert user.verdict.startswith("STILL LEAKS") and user.view.subject.step_noun == "batch"
    readings, size = user.readings("growth"), format_bytes(user.view.finding.bytes)
    assert readings["In all"] == readings["python-heap.h5"] == size
    assert "per batch" in user.panel.findings.rows.rows[0].values[1]
    user.press("Ctrl+Shift+C")
    (line,) = (line for line in user.clipboard.splitlines() if "REMAINS" in line and "leak: " in line)
    assert line.count("per batch") == 2


def test_the_chart_has_the_figure_of_a_leak_that_no_holder_measures(start, recordings):
    user = start(recordings["native"], recordings["repaired"], compare=True)
    assert user.readings("growth")["In all"] == format_bytes(user.view.finding.bytes)


def test_the_change_of_the_peak_shows_by_module_and_line_and_swaps(start, recordings):
    user = start(recordings["small"])
    user.click(user.space.header.compare)
    user.answer_dialog(recordings["large"])
    assert user.panel.caption.text().split() == ["Before:", "large.h5", "After:", "small.h5"]
    assert "The traced peak on cpu goes from" in user.verdict
    assert "large.h5, peak" in user.readings("device")

    def change(grouping, name):
        section = user.row(user.panel.changes, f"Traced peak on cpu, by {grouping}")
        assert sum(row.values[3] for row in section.children) == section.values[3]
        return next(row.values[3] for row in section.children if name in row.values[0])

    weights = 65 * (WORDS["large"] - WORDS["small"]) * 4
    assert (change("module", "head"), change("line", "self.head = ")) == (-3 * weights, -weights)
    user.click(user.panel.swap)
    assert user.panel.caption.text().split() == ["Before:", "small.h5", "After:", "large.h5"]
    assert (change("module", "head"), change("line", "self.head = ")) == (3 * weights, weights)
