"""RSS climbs as a buffer that was allocated at the start is written."""

import numpy as np
import torch
from torch import nn

frames = np.zeros((400, 512, 1024), np.uint8)
model = nn.Linear(1024, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for step in range(150):
    frames[step] = step
    optimizer.zero_grad()
    model(torch.from_numpy(frames[step, :4]).float()).mean().backward()
    optimizer.step()
