"""lru_cache tells tensors apart by identity, so it never hits."""

import functools

import torch
from torch import nn


@functools.cache
def distances(points):
    return torch.cdist(points, points)


model = nn.Linear(128, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(80):
    optimizer.zero_grad()
    model(distances(torch.randn(128, 3))).pow(2).mean().backward()
    optimizer.step()
