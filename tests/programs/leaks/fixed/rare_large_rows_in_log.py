import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
log = []
for step in range(6000):
    loss = F.mse_loss(model(torch.randn(4, 16)), torch.zeros(4, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    row = {"step": step}
    if step % 200 == 199:
        row["video"] = f"videos/{step}.mp4"
    log.append(row)
print(f"loss {loss.item():.4f}")
