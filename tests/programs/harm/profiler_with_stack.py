"""A program profiles ten of its own steps with Python stacks, then reads the table."""

import torch
from torch.profiler import ProfilerActivity, profile

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with profile(activities=[ProfilerActivity.CPU], with_stack=True) as profiler:
    for step in range(10):
        optimizer.zero_grad()
        model(torch.ones(4, 64)).pow(2).sum().backward()
        optimizer.step()
print("addmm calls", sum(event.count for event in profiler.key_averages() if event.key == "aten::addmm"))
