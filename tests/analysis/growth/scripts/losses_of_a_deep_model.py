"""Each kept loss has a graph that is too deep to walk whole."""

import torch
from torch import nn

cell = nn.Linear(8, 8)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.001)
losses = []
for _ in range(60):
    state = torch.randn(2, 8)
    for _ in range(400):
        state = cell(state).tanh()
    loss = state.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss)
