"""One row is kept as a numpy array, and with it the whole activation."""

import torch
from torch import nn

model = nn.Linear(64, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
examples = []
for _ in range(80):
    hidden = model(torch.randn(128, 64))
    optimizer.zero_grad()
    hidden.pow(2).mean().backward()
    optimizer.step()
    examples.append(hidden.detach().numpy()[0])
