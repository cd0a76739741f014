"""Models that others wrote, against torch's profiler."""

import pytest

from tests.support.cli import memviewer, report
from tests.support.fits import real_trials

pytestmark = pytest.mark.full

GPT2_PARAMETERS, RESNET_PARAMETERS = 81_912_576, 25_557_032
LORA_PARAMETERS = 6 * 8 * (768 + 3 * 768)


def peak_of(folder, name):
    (truth,) = (trial.truth for trial in real_trials(folder, name, [{}]))
    peak = report(folder / f"{name}.h5")["anatomy"][0]
    assert peak["bytes"] == peak["run_peak_bytes"] == pytest.approx(truth, rel=0.001)
    assert peak["by_category"]["other"] < 0.05 * truth
    return peak


@pytest.mark.slow
def test_gpt2_under_the_trainer_peaks_at_its_tied_embedding(tmp_path):
    peak = peak_of(tmp_path, "gpt2")
    assert peak["by_category"]["parameters"] == 4 * GPT2_PARAMETERS
    assert peak["by_category"]["optimizer"] == pytest.approx(8 * GPT2_PARAMETERS, rel=1e-4)
    assert peak["by_module"][0]["name"] == "transformer.wte"


def test_the_report_of_a_lora_fine_tune_begins_with_the_logits_and_the_loss(tmp_path):
    peak = peak_of(tmp_path, "lora")
    assert peak["phase"] == "backward"
    assert peak["by_category"]["parameters"] == 4 * (GPT2_PARAMETERS + LORA_PARAMETERS)
    text = memviewer("report", tmp_path / "lora.h5").stdout
    assert "The logits and the loss take" in text[text.index("PEAK") :].splitlines()[1]
    assert "episode" not in text


@pytest.mark.slow
def test_a_resnet_peaks_in_the_activations_of_its_stages(tmp_path):
    peak = peak_of(tmp_path, "resnet")
    categories = peak["by_category"]
    assert (peak["phase"], max(categories, key=categories.get)) == ("backward", "activations")
    assert categories["parameters"] == categories["optimizer"] == 4 * RESNET_PARAMETERS
    assert peak["by_folded_module"][0]["name"] == "resnet.encoder.stages.*"
