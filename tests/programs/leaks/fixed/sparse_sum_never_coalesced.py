import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Linear(512, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
visits = torch.sparse_coo_tensor(torch.zeros(2, 0, dtype=torch.long), torch.zeros(0), (64, 64))
for step in range(200):
    optimizer.zero_grad()
    model(torch.randn(16, 512)).square().mean().backward()
    optimizer.step()
    seen = torch.sparse_coo_tensor(torch.randint(64, (2, 8192)), torch.ones(8192), (64, 64))
    visits = (visits * 0.9 + seen).coalesce()
