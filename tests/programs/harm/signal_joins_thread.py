"""A signal handler waits for a thread that does one optimizer step. A timer sends the signal while the
loop trains.
"""

import signal
import threading

import torch


def make():
    model = torch.nn.Linear(8, 8)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()


main, side, handled = make(), make(), []


def handler(number, frame):
    thread = threading.Thread(target=step, args=side)
    thread.start()
    thread.join()
    handled.append(number)
    if len(handled) < 30:
        signal.setitimer(signal.ITIMER_REAL, 0.02)


step(*main)
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.02)
while len(handled) < 30:
    step(*main)
print("handled", len(handled))
