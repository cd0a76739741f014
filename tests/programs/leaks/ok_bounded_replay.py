import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

q_net = nn.Sequential(
    nn.AvgPool2d(8), nn.Flatten(), nn.Linear(4 * 16 * 16, 128), nn.ReLU(), nn.Linear(128, 6)
).to(device)
optimizer = torch.optim.Adam(q_net.parameters(), lr=1e-3)
replay = deque(maxlen=90)
random.seed(0)


def env_step():
    return torch.rand(4, 128, 128), random.randrange(6), random.random()


for step in range(200):
    replay.append(env_step())
    frames, actions, rewards = zip(*random.choices(replay, k=8))
    q = q_net(torch.stack(frames).to(device))
    chosen = q.gather(1, torch.tensor(actions, device=device)[:, None]).squeeze(1)
    loss = F.smooth_l1_loss(chosen, torch.tensor(rewards, device=device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
