import torch
import torch.nn as nn

torch.set_num_threads(1)


class Pruned(Exception):
    pass


X, Y = torch.randn(256, 64), torch.randint(10, (256,))


def objective(n):
    width = 64 + n * 389 % 900
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(16):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X), Y).backward()
        optimizer.step()
        if step == 5 and n % 4:
            raise Pruned


def run_trial(n):
    error = None
    try:
        objective(n)
    except Pruned as caught:
        error = caught
    return error is None


for n in range(80):
    run_trial(n)
