import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
profiler = torch.profiler.profile(
    activities=[torch.profiler.ProfilerActivity.CPU],
    record_shapes=True,
    schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
)
profiler.start()
for step in range(200):
    batch = torch.randn(32, 64)
    loss = F.mse_loss(model(batch), batch.relu())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    profiler.step()
profiler.stop()
print(f"loss {loss.item():.4f}")
