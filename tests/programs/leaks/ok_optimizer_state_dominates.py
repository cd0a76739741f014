import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

BATCH_SIZE = int(sys.argv[1]) if len(sys.argv) > 1 else 5


class QNetwork(nn.Module):
    def __init__(self, width=2048):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(72, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )

    def forward(self, state, action):
        return self.layers(torch.cat([state, action], 1))


q1 = QNetwork().to(device)
optimizer = torch.optim.Adam(q1.parameters(), lr=3e-4)
for step in range(60):
    state, action = torch.randn(BATCH_SIZE, 64, device=device), torch.randn(BATCH_SIZE, 8, device=device)
    q_target = state.mean(1, keepdim=True) - action.pow(2).mean(1, keepdim=True)
    loss = F.mse_loss(q1(state, action), q_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
