import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class PrecisionAtOne:
    def __init__(self):
        self.reset()

    def reset(self):
        self.scores, self.targets = [], []

    def update(self, logits, labels):
        self.scores.append(logits.detach().sigmoid())
        self.targets.append(labels)

    def compute(self):
        hits = [t.gather(1, s.argmax(1, keepdim=True)) for s, t in zip(self.scores, self.targets)]
        return torch.cat(hits).mean().item()


model = nn.Sequential(nn.Linear(200, 128), nn.ReLU(), nn.Linear(128, 200)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
train_metric = PrecisionAtOne()
for epoch in range(8):
    for step in range(20):
        x = torch.randn(128, 200, device=device)
        labels = (x > 1).float()
        logits = model(x)
        loss = F.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        train_metric.update(logits, labels)
    print(f"epoch {epoch} precision {train_metric.compute():.3f}")
    train_metric.reset()
