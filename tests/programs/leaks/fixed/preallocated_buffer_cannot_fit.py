import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Replay:
    def __init__(self, capacity):
        self.states = np.zeros((capacity, 8192), np.float32)
        self.next_states = np.zeros((capacity, 8192), np.float32)
        self.position = 0

    def add(self, state, next_state):
        self.states[self.position], self.next_states[self.position] = state, next_state
        self.position = (self.position + 1) % len(self.states)


RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
replay = Replay(capacity=200)
model = nn.Linear(8192, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
for step in range(300):
    states = torch.randn(5, 8192)
    for i in range(4):
        replay.add(states[i].numpy(), states[i + 1].numpy())
    loss = F.mse_loss(model(states), states[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
