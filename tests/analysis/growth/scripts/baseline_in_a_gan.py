"""Two optimizers, and a moving average of an attached score."""

import torch
from torch import nn


class Trainer:
    def __init__(self):
        self.generator = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 32))
        self.critic = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
        self.optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (self.critic, self.generator)]
        self.baseline = 0.0

    def update(self):
        for sign, optimizer in zip((1, -1), self.optimizers, strict=True):
            score = self.critic(self.generator(torch.randn(32, 8))).mean()
            optimizer.zero_grad()
            (sign * score).backward()
            optimizer.step()
        self.baseline = 0.9 * self.baseline + 0.1 * score


trainer = Trainer()
for _ in range(300):
    trainer.update()
