"""Losses are summed attached for ten steps, then backward runs and the sum starts again."""

import torch
from torch import nn

cell, head = nn.GRUCell(16, 64), nn.Linear(64, 1)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()])
state, total, recent = torch.zeros(8, 64), 0, []
for tick in range(900):
    state = cell(torch.randn(8, 16), state)
    total = total + head(state).pow(2).mean()
    if tick % 10 == 9:
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        state, total = state.detach(), 0
        recent.append(torch.randn(4096))
        recent = recent[-500:]
