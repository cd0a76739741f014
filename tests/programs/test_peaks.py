"""Each program of peaks/ is recorded once. Its peak and each prediction are held against real runs."""

import json

import pytest

from tests.programs import peak_cases
from tests.support.cli import memviewer, report

pytestmark = pytest.mark.programs

BRIEF = "unrolled_recurrence.py"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.brief] if name == BRIEF else []) for name in peak_cases.EXPECTED],
)
def test_the_peak_and_its_changes_are_those_of_real_runs(tmp_path, name):
    memviewer("run", peak_cases.FOLDER / name, cwd=tmp_path)
    truths = peak_cases.true_peaks(name)
    peak_cases.check_anatomy(name, report(tmp_path / "run.h5"), truths.pop(""))
    for flags, truth in truths.items():
        answer = json.loads(memviewer("fit", "run.h5", "--json", *flags.split(), cwd=tmp_path).stdout)
        peak_cases.check_prediction(flags, answer, truth)


@pytest.mark.brief
def test_a_run_under_autocast_is_known_to_have_it(tmp_path):
    memviewer("run", peak_cases.FOLDER / "explicit_attention.py", "--precision", "bf16", cwd=tmp_path)
    done = memviewer("fit", "run.h5", "--precision", "bf16", cwd=tmp_path, code=2)
    assert "autocast" in done.stderr
