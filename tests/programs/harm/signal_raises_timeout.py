"""A signal handler raises an ordinary exception to end the loop, as time limits and preemption handlers
do.
"""

import signal
import time

import torch


class Preempted(Exception):
    pass


def handler(number, frame):
    raise Preempted


model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
signal.signal(signal.SIGALRM, handler)
# The first step imports modules, and an exception inside an import can leave one half made.
model(torch.ones(2, 8)).sum().backward()
optimizer.step()
optimizer.zero_grad()
caught = 0
for attempt in range(20):
    # An exception that lands inside torch's own switch of the grad mode leaves it off.
    torch.set_grad_enabled(True)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        end = time.monotonic() + 1
        while time.monotonic() < end:
            optimizer.zero_grad()
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
    except Preempted:
        caught += 1
print("caught", caught, "of 20")
