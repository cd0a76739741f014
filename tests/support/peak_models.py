"""Models that others wrote, trained for a few steps.

    python -m tests.support.peak_models DEVICE JOBS

JOBS is as for fit_programs.py, with the arguments of `train` here.
"""

import functools

import torch
import transformers
from torch.utils.checkpoint import checkpoint

from tests.support import fit_programs

BATCH_SIZE = 4


def fine_tune(model, device, batch_size, checkpointing, bf16, optimizer):
    tokens = torch.arange(3 * batch_size * 96).reshape(-1, 96)
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=2,
        per_device_train_batch_size=batch_size,
        gradient_checkpointing=checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        bf16=bf16,
        optim={"adam": "adamw_torch", "fused": "adamw_torch_fused", "sgd": "sgd"}[optimizer or "fused"],
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=data).train()


def gpt2(*how):
    fine_tune(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), *how)


def lora(*how):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    fine_tune(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)), *how)


def resnet(device, batch_size, checkpointing, bf16, optimizer):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    for module in model.to(device).modules():
        if checkpointing and type(module).__name__ == "ResNetBottleNeckLayer":
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    stepper = fit_programs.OPTIMIZERS[optimizer or "momentum"](model.parameters())
    for _ in range(2):
        images, labels = torch.randn(batch_size, 3, 224, 224), torch.zeros(batch_size, dtype=torch.long)
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            loss = model(images.to(device), labels=labels.to(device)).loss
        loss.backward()
        stepper.step()
        stepper.zero_grad()


def train(device, name, batch_size=BATCH_SIZE, checkpoint=False, bf16=False, optimizer=None):
    globals()[name](device, batch_size, checkpoint, bf16, optimizer)


if __name__ == "__main__":
    transformers.Trainer, transformers.GPT2LMHeadModel  # noqa: B018 (imported once, before the forks)
    fit_programs.main(train)
