"""Validation runs without no_grad, and its summed loss is kept for every epoch."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
history = {"train": [], "valid": []}


def validate():
    total = 0
    for _ in range(3):
        total = total + model(torch.randn(128, 64)).pow(2).mean()
    return total / 3


for step in range(150):
    loss = model(torch.randn(32, 64)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history["train"].append(loss.item())
    if step % 15 == 14:
        history["valid"].append(validate())
