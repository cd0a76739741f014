"""Hard examples are collected only once a warm-up is over."""

import torch
from torch import nn


class Miner:
    __slots__ = ("hard",)

    def __init__(self):
        self.hard = {}


def train():
    model, miner = nn.Linear(256, 4), Miner()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(200):
        batch = torch.randn(64, 256)
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()
        if step >= 150:
            miner.hard[step] = batch * 2


train()
