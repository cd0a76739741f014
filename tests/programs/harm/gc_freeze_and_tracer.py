"""A loop uses gc.freeze, gc.disable, gc callbacks and its own tracer, and expects deleted tensors to go
at once.
"""

import gc
import sys
import weakref

import torch

model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
collections, lines = [], []


def tracer(frame, event, argument):
    if frame.f_code.co_filename != __file__:
        return None
    lines.append(frame.f_lineno)
    return tracer


def train():
    gone = 0
    for step in range(100):
        batch = torch.ones(4, 16)
        watch = weakref.ref(batch)
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        del batch
        gone += watch() is None
        if step % 25 == 0:
            gc.collect()
    return gone


gc.collect()
gc.freeze()
gc.disable()
gc.set_threshold(900, 11, 12)
gc.callbacks.append(lambda phase, info: collections.append(phase))
sys.settrace(tracer)
gone = train()
print("tracer kept", sys.gettrace() is tracer)
sys.settrace(None)
print(gone, len(lines), len(collections), gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0)
