"""A mask is cached for each of a few dozen lengths."""

import random

import torch
from torch import nn

random.seed(1)
masks, model = {}, nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(250):
    length = random.randrange(200, 240)
    if length not in masks:
        masks[length] = torch.ones(length, length).tril()
    optimizer.zero_grad()
    (masks[length] @ model(torch.randn(length, 16))).mean().backward()
    optimizer.step()
