"""torch reads this variable when its first kernel runs, so setting it after the import works."""

import os

import torch

os.environ["ATEN_CPU_CAPABILITY"] = "default"
print(torch.backends.cpu.get_cpu_capability(), torch.linspace(0, 1, 999).exp().sum().item())
