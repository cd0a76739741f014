"""Each transition points to the one before, so the newest holds them all."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass
class Transition:
    observation: np.ndarray
    previous: object


policy = nn.Linear(4096, 2)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.001)
latest = None
for _ in range(100):
    latest = Transition(np.random.rand(4096).astype(np.float32), latest)
    optimizer.zero_grad()
    policy(torch.from_numpy(latest.observation)).pow(2).sum().backward()
    optimizer.step()
