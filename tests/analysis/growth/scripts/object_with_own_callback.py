"""A batch keeps one of its own bound methods."""

import torch
from torch import nn


class Batch:
    def __init__(self):
        self.pixels = torch.rand(64, 1024)
        self.transform = self.normalised

    def normalised(self):
        return self.pixels - 0.5


model = nn.Linear(1024, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(120):
    optimizer.zero_grad()
    model(Batch().transform()).mean().backward()
    optimizer.step()
