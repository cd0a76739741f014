"""A loop pickles and deep-copies its model and optimizer, forks a Pool, changes folder, and leaves by
os._exit.
"""

import copy
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import threading

import torch


def score(blob):
    model, optimizer = pickle.loads(blob)
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    return round(model.weight.sum().item(), 5)


torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(40):
    optimizer.zero_grad()
    model(torch.randn(2, 8)).pow(2).sum().backward()
    optimizer.step()
    model, optimizer = copy.deepcopy((model, optimizer))
    if step % 10 == 0:
        os.chdir(tempfile.gettempdir())
        blob = pickle.dumps((model, optimizer))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(step, b"memviewer" in blob, pool.map(score, [blob] * 3), sorted(vars(optimizer)))
try:
    os.wait()
except ChildProcessError:
    print("no children", threading.active_count(), random.random(), torch.rand(1).item())
sys.stdout.flush()
os._exit(0)
