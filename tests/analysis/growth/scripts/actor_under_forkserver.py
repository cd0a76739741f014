"""An actor that only runs the policy keeps its attached values."""

import torch
import torch.multiprocessing as mp
from torch import nn


def act():
    policy = nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 1))
    values = []
    for _ in range(120):
        values.append(policy(torch.randn(16, 128)).mean())


if __name__ == "__main__":
    actor = mp.get_context("forkserver").Process(target=act)
    actor.start()
    actor.join()
