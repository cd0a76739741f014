import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class EpisodicMemory(nn.Module):
    def __init__(self, size, width):
        super().__init__()
        self.register_buffer("slots", torch.zeros(size, width))

    def write(self, index, cell_state):
        self.slots[index % len(self.slots)].copy_(cell_state[0].detach().cpu())


memory = EpisodicMemory(64, 64).share_memory()
cell, critic = nn.LSTMCell(16, 64).to(device), nn.Linear(64, 1).to(device)
optimizer = torch.optim.Adam([*cell.parameters(), *critic.parameters()], lr=1e-3)
for rollout in range(120):
    state, values = None, []
    for observation in torch.randn(20, 1, 16, device=device):
        state = cell(observation, state)
        values.append(critic(state[0]))
    loss = (torch.cat(values) - 1).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    memory.write(rollout, state[1])
print(f"loss {loss.item():.4f}")
