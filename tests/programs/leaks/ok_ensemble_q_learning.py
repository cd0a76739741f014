import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

HEADS, ACTIONS, OBS, STORED = 5, 4, 12, 50000


class EnsembleQ(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.stem = nn.Linear(OBS, width)
        self.middle = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.heads = nn.Parameter(0.05 * torch.randn(HEADS, width, ACTIONS))

    def forward(self, obs):
        z = self.stem(obs)
        z = F.layer_norm(z + self.middle(z), z.shape[-1:])
        return torch.einsum("bw,hwa->bha", z, self.heads)


store = (
    torch.randn(STORED, OBS),
    torch.randint(ACTIONS, (STORED, HEADS, 1)),
    torch.randn(STORED),
    torch.randn(STORED, OBS),
)
q_net = EnsembleQ().to(device)
optimizer = torch.optim.Adam(q_net.parameters())
for step in range(200):
    rows = torch.randint(STORED, (128,))
    obs, action, reward, following = (column[rows].to(device) for column in store)
    with torch.no_grad():
        target = reward + 0.98 * q_net(following).amax(2).mean(1)
    loss = F.huber_loss(q_net(obs).gather(2, action).mean((1, 2)), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
