"""A better agent lives longer, so each episode's graphs take more than the last."""

import torch
from torch import nn

policy = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2))
optimizer = torch.optim.SGD(policy.parameters(), lr=0.001)
for episode in range(60):
    log_probs, states = [], []
    for _ in range(4 + episode):
        states.append(torch.randn(8, 256))
        log_probs.append(policy(states[-1]).log_softmax(1)[0, 0])
    optimizer.zero_grad()
    torch.stack(log_probs).sum().backward()
    optimizer.step()
