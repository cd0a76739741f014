"""A logging handler keeps each record, and the record its arguments."""

import logging
import logging.handlers

import torch
from torch import nn

logging.getLogger("train").addHandler(logging.handlers.BufferingHandler(float("inf")))
model = nn.Linear(64, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(100):
    output = model(torch.randn(64, 64))
    optimizer.zero_grad()
    output.mean().backward()
    optimizer.step()
    logging.getLogger("train").warning("output %s", output.detach())
