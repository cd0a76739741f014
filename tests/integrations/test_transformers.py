import pytest

from memviewer import load
from tests.integrations.curves import curves
from tests.integrations.timeline import phases
from tests.support.cli import python, record, report, write_script

pytestmark = pytest.mark.full

SCRIPT = """
    import sys
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Watcher(TrainerCallback):
        def __init__(self):
            self.gradients = []

        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            self.gradients.append(model.lm_head.weight.grad.clone())

    callbacks = [Watcher()] if "leak" in sys.argv else []
    if "callback" in sys.argv:
        from memviewer.integrations.transformers import RecorderCallback
        callbacks.append(RecorderCallback("fit.h5", log_memory=True))
    model = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_positions=16, n_embd=32, n_layer=1, n_head=2))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (320, 16))]
    arguments = TrainingArguments(
        "out", max_steps=120, per_device_train_batch_size=4, gradient_accumulation_steps=2, use_cpu=True,
        eval_strategy="steps", eval_steps=40, logging_steps=5, save_steps=50,
        report_to="tensorboard" if "callback" in sys.argv else "none",
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:24], callbacks=callbacks)
    if "callback" in sys.argv:
        from transformers.integrations import TensorBoardCallback
        original, calls = TensorBoardCallback.on_log, []
        TensorBoardCallback.on_log = lambda *args, **kwargs: calls.append(original(*args, **kwargs))
    trainer.train()
    # Some loggers count each call as a step.
    assert "callback" not in sys.argv or len(calls) == len(trainer.state.log_history)
    trainer.evaluate()
"""


def test_an_ordinary_run_raises_no_alarm(tmp_path):
    recording = record(tmp_path, SCRIPT)
    assert recording.leaks == []
    assert (recording.report["verdict"], recording.report["steps"]) == ("no-leak", 120)


def test_a_leak_in_a_callback_is_named_with_its_holder(tmp_path):
    recording = record(tmp_path, SCRIPT, "leak")
    (leak,) = recording.leaks
    assert leak["holder"] == "global callbacks[*].gradients[*]"
    assert leak["bytes_per_step"] == pytest.approx(512 * 32 * 4, rel=0.1)
    assert leak["sites"][0]["line"] == recording.line("gradients.append")


def test_the_callback_records_steps_and_phases(tmp_path):
    python(write_script(tmp_path, SCRIPT), "callback", cwd=tmp_path)
    fit = report(tmp_path / "fit.h5")
    assert [fit[key] for key in ("steps", "ended", "verdict")] == [120, "exit", "no-leak"]
    assert fit["processes"][0]["step_source"] == "explicit"
    evaluations = [(step, sign + "eval") for step in (40, 80, 120) for sign in "+-"]
    assert phases(tmp_path / "fit.h5") == [(0, "+train"), *evaluations, (120, "-train")]
    assert phases(tmp_path / "fit-eval.h5") == [(0, "+eval"), (3, "-eval")]
    logged = curves(tmp_path)
    assert logged["train/memory/cpu_tensors_mib"].keys() == logged["train/loss"].keys()
    with load(tmp_path / "fit.h5") as run:
        resident = run.series("rss").value.max() / 2**20
    assert max(logged["train/memory/resident_mib"].values()) == pytest.approx(resident, rel=0.1)
