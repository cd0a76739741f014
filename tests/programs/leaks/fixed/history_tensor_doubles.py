import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class History:
    def __init__(self, width):
        self.rows, self.used = torch.zeros(64, width), 0

    def record(self, block):
        if self.used + len(block) > len(self.rows):
            larger = torch.zeros(2 * len(self.rows), self.rows.shape[1])
            larger[: self.used] = self.rows[: self.used]
            self.rows = larger
        self.rows[self.used : self.used + len(block)] = block
        self.used += len(block)


history = History(1024)
model = nn.Sequential(nn.Linear(128, 1024), nn.ReLU())
head = nn.Linear(1024, 4)
optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=1e-3)
for step in range(400):
    features = model(torch.randn(64, 128))
    loss = F.cross_entropy(head(features), torch.randint(4, (64,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history.record(features.detach())
    history.used %= 512
print(f"loss {loss.item():.4f}")
