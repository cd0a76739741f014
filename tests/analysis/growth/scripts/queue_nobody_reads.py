"""A thread makes frames for a viewer that was never started."""

import queue
import threading

import torch
from torch import nn

turn, done = threading.Semaphore(0), threading.Semaphore(0)


def render():
    frames = queue.Queue()
    while turn.acquire():
        frames.put(torch.rand(3, 64, 64))
        done.release()


threading.Thread(target=render, daemon=True).start()
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(80):
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    turn.release()
    done.acquire()
