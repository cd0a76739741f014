import ctypes

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def hand_to_extension(tensor):
    """Stands for a C extension that takes a reference and never drops it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))


journal = []
model = nn.Sequential(nn.Linear(4096, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(300):
    frames = torch.randn(16, 4096)
    loss = F.mse_loss(model(frames), frames[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    journal.append(
        {
            "step": step,
            "loss": loss.item(),
            "shape": list(frames.shape),
            "tag": f"train/{step:06d}",
            "range": [frames.min().item(), frames.max().item()],
        }
    )
print(f"loss {loss.item():.4f}")
