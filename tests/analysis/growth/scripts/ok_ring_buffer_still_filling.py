"""A list with a capacity in code, which the run ends before reaching."""

import random

import torch
from torch import nn


class Replay:
    def __init__(self, capacity):
        self.capacity, self.memory, self.position = capacity, [], 0

    def push(self, transition):
        if len(self.memory) < self.capacity:
            self.memory.append(None)
        self.memory[self.position] = transition
        self.position = (self.position + 1) % self.capacity


replay, model = Replay(2000), nn.Linear(4096, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(120):
    for _ in range(4):
        replay.push((torch.randn(4096), random.random()))
    if len(replay.memory) >= 4:
        model(torch.stack([state for state, _ in random.sample(replay.memory, 4)])).mean().backward()
        optimizer.step()
