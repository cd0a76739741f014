"""The programs in peaks/, and what a report and a prediction on each must say."""

import json
from pathlib import Path

import pytest

from tests.support.cli import python

FOLDER = Path(__file__).with_name("peaks")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

PEAK_TOLERANCE, BATCH_TOLERANCE, CHANGE_TOLERANCE = 0.02, 0.05, 0.10

# One import of torch serves all flags, each in a child of its own.
PROFILE = """
import os, runpy, sys
import torch, torch._dynamo

script, *questions = sys.argv[1:]
sys.path.insert(0, os.path.dirname(script))
for flags in questions:
    if os.fork() == 0:
        sys.argv = [script, *flags.split(), "--steps", "3"]
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=cpu, profile_memory=True) as run:
            runpy.run_path(script, run_name="__main__")
        events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
        alive = peak = 0
        for event in sorted(events, key=lambda e: e.start_ns() if hasattr(e, "start_ns") else e.start_us()):
            alive += event.nbytes()
            peak = max(peak, alive)
        print(peak, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, flags
"""


def true_peaks(name):
    """Return the most tensor bytes alive at once in real runs, by torch's profiler. The key is the flags."""
    questions = ["", *EXPECTED[name]["questions"]]
    printed = python("-c", PROFILE, FOLDER / name, *questions).stdout.split()
    return dict(zip(questions, map(int, printed), strict=True))


def check_anatomy(name, report, true_peak):
    case, peak = EXPECTED[name], report["anatomy"][0]
    categories, line = peak["by_category"], peak["by_line"][0]
    assert peak["bytes"] == pytest.approx(true_peak, rel=PEAK_TOLERANCE)
    assert peak["phase"] in case["phases"]
    assert sum(categories.values()) == peak["bytes"]
    assert categories["parameters"] == pytest.approx(case["parameters"], rel=0.01)
    assert max(categories, key=categories.get) in case["categories"]
    assert categories["other"] <= 0.05 * peak["bytes"]
    assert any(part in peak["by_module"][0]["name"] for part in case["modules"])
    assert f"{Path(line['file']).name}:{line['line']}" in case["lines"]


def check_prediction(flags, answer, true_peak):
    only_the_batch = flags.count("--") == 1 and "--batch-size" in flags
    tolerance = BATCH_TOLERANCE if only_the_batch else CHANGE_TOLERANCE
    assert answer["peak_bytes"] == pytest.approx(true_peak, rel=tolerance), flags
