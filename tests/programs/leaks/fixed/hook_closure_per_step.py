import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def sparsify_updates(weight, fraction):
    magnitude = weight.detach().abs()
    keep = (magnitude > fraction * magnitude.mean()).float()
    return weight.register_hook(lambda grad: grad * keep)


for step in range(120):
    handle = sparsify_updates(model[0].weight, fraction=0.5 * step / 120)
    x = torch.randn(64, 256, device=device)
    loss = F.cross_entropy(model(x), x[:, :10].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    handle.remove()
    if step % 40 == 0:
        print(f"step {step} loss {loss.item():.4f}")
