import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class LayerStats:
    def __init__(self, layer):
        self.feature_maps = []
        layer.register_forward_hook(self.on_forward)

    def on_forward(self, module, inputs, output):
        self.feature_maps = [output.detach()]

    def sparsity(self):
        return (self.feature_maps[-1] == 0).float().mean().item()


model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
).to(device)
stats = LayerStats(model[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(120):
    x, y = torch.randn(16, 3, 32, 32, device=device), torch.randint(10, (16,), device=device)
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 40 == 0:
        print(f"step {step} loss {loss.item():.3f} sparsity {stats.sparsity():.2f}")
