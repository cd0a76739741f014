"""A test scripts time.time with unittest.mock, to check that training stops when its time is up."""

import time
from unittest import mock

import torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(seconds):
    steps, end = 0, time.time() + seconds
    while time.time() < end:
        optimizer.zero_grad()
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
        steps += 1
    return steps


train(0.05)
with mock.patch("time.time", side_effect=range(1000)):
    steps = train(30)
print("steps", steps)
