"""A simulator written in C forgets to free a buffer."""

import ctypes

import torch
from torch import nn

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(150):
    ctypes.memset(libc.malloc(100_000), 1, 100_000)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
