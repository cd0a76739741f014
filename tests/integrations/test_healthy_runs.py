"""Ordinary runs of real training libraries raise no alarm."""

import pytest

from tests.support.cli import record

pytestmark = pytest.mark.full

RL = """
    from stable_baselines3 import {algorithm}
    {algorithm}("MlpPolicy", "{task}", seed=0, {options}).learn({steps})
"""
TRAINER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_positions=32, n_embd=32, n_layer=2, n_head=2))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(512, (400, 32))]
    arguments = TrainingArguments(
        "out", max_steps=160, per_device_train_batch_size=8, use_cpu=True, report_to="none",
        eval_strategy="steps", eval_steps=40, logging_steps=5, save_steps=60,
    )
    def metrics(prediction):
        return {"mean": float(prediction.predictions.mean())}
    Trainer(model, arguments, train_dataset=data, eval_dataset=data[:64], compute_metrics=metrics).train()
"""
LIGHTNING = """
    import lightning, torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))
            self.outputs = []
        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True, prog_bar=True)
            return loss
        def validation_step(self, batch):
            self.outputs.append(self.net(batch[0]))
        def on_validation_epoch_end(self):
            self.log("spread", torch.cat(self.outputs).std())
            self.outputs.clear()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = TensorDataset(torch.randn(2048, 256), torch.randint(4, (2048,)))
    loaders = DataLoader(data, 32, shuffle=True), DataLoader(data, 256)
    lightning.Trainer(max_epochs=6).fit(Classifier(), *loaders)
"""
PROGRAMS = {
    "PPO": RL.format(algorithm="PPO", task="CartPole-v1", options="n_steps=512, n_epochs=5", steps=3000),
    "DQN": RL.format(algorithm="DQN", task="CartPole-v1", options="", steps=3000),
    "SAC": RL.format(algorithm="SAC", task="Pendulum-v1", options="batch_size=64", steps=350),
    "Trainer": TRAINER,
    "Lightning": LIGHTNING,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_healthy_run_is_called_ok(tmp_path, name):
    recording = record(tmp_path, PROGRAMS[name])
    assert [f for f in recording.findings if f["severity"] != "note" and f["kind"] != "contention"] == []
    assert "\nOK  No leak found" in recording.done.stderr
