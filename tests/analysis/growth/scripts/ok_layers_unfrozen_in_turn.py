"""Gradients and Adam's state appear in four stairs."""

import torch
from torch import nn

model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(5)]).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters())
for step in range(150):
    if step % 25 == 0 and step < 125:
        model[4 - step // 25].requires_grad_(True)
    optimizer.zero_grad()
    model(torch.randn(8, 256)).mean().backward()
    optimizer.step()
