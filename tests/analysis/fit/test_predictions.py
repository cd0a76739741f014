"""Predictions against real second runs on the CPU."""

import pytest

from tests.support.fits import real_trials, trials

pytestmark = pytest.mark.full


def test_generated_models_are_predicted_closely_and_lie_in_the_stated_range(tmp_path):
    found = trials(tmp_path, "cpu", range(10))
    assert [one for one in found if abs(one.error) > one.tolerance] == []
    assert sum(one.in_range for one in found) >= 0.95 * len(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "lora", "resnet"])
def test_models_that_others_wrote_are_predicted_closely(tmp_path, name):
    assert [one for one in real_trials(tmp_path, name) if abs(one.error) > one.tolerance] == []
