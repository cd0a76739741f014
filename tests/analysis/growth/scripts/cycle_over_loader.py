"""itertools.cycle keeps every batch of its first pass."""

import itertools

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.rand(3, 32, 32)


model = nn.Conv2d(3, 2, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = itertools.cycle(DataLoader(Images(), batch_size=8))
for _ in range(80):
    optimizer.zero_grad()
    model(next(batches)).mean().backward()
    optimizer.step()
