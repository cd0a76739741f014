"""A leaking program with a busy thread reaps its children, counts SIGCHLD and has a handler for forks.
It never forks.
"""

import os
import signal
import threading
import time

import torch

events, kept = [], []
signal.signal(signal.SIGCHLD, lambda *_: events.append("SIGCHLD"))
os.register_at_fork(before=lambda: events.append("fork"))


def spin():
    while True:
        sum(range(1000))
        time.sleep(0.001)


threading.Thread(target=spin, daemon=True).start()
model = torch.nn.Linear(64, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(300):
    output = model(torch.ones(32, 64))
    output.mean().backward()
    optimizer.step()
    kept.append(output.detach())
    time.sleep(0.02)
    try:
        events.append(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        pass
print(sorted(set(map(str, events))))
