"""Models that others wrote, trained for a few steps.

    peak_models.py NAME [--truth]

With --truth it prints the profiler's peak.
"""

import sys

import torch
import transformers

from tests.support.peak_programs import true_peak


def fine_tune(model):
    tokens = torch.arange(12 * 96).reshape(12, 96)
    arguments = transformers.TrainingArguments(
        "out", max_steps=3, per_device_train_batch_size=4, report_to=[], save_strategy="no", use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=data).train()


def gpt2():
    fine_tune(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))


def lora():
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    fine_tune(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)))


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for _ in range(3):
        model(torch.randn(4, 3, 224, 224), labels=torch.zeros(4, dtype=torch.long)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    if "--truth" in sys.argv:
        print(true_peak(globals()[sys.argv[1]]))
    else:
        globals()[sys.argv[1]]()
