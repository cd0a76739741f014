import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


def flatten_batch(batch):
    leaves = []

    def visit(node):
        if isinstance(node, dict):
            for child in node.values():
                visit(child)
        else:
            leaves.append(node.to(device, torch.float32))

    visit(batch)
    return leaves


def load_batch():
    return {
        "inputs": {"video": torch.randint(256, (16, 32768), dtype=torch.uint8)},
        "label": torch.randint(2, (16, 1)),
    }


model = nn.Sequential(nn.AvgPool1d(64), nn.LayerNorm(512), nn.Linear(512, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(200):
    video, label = flatten_batch(load_batch())
    loss = F.binary_cross_entropy_with_logits(model(video), label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
