"""The run ends in the middle of an epoch, with the list at its fullest."""

import torch
from torch import nn

model = nn.Linear(64, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
outputs = []
for step in range(179):
    if step % 60 == 0:
        outputs = []
    output = model(torch.randn(64, 64))
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    outputs.append(output.detach())
