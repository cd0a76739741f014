import random

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Translator(nn.Module):
    def __init__(self, vocab=40, width=32):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.context = nn.Sequential(
            nn.Conv1d(width, width, 5, padding=2), nn.ReLU(), nn.Conv1d(width, vocab, 3, padding=1)
        )

    def forward(self, source):
        return self.context(self.embed(source).transpose(1, 2)).transpose(1, 2)


random.seed(0)
lengths = random.sample(range(20, 220), 120)
model = Translator().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for length in [max(lengths)] * len(lengths):
    source = torch.randint(40, (8, length), device=device)
    policy = torch.distributions.Categorical(logits=model(source))
    sampled = policy.sample()
    reward = (sampled == source).float().mean(1, keepdim=True)
    loss = -((reward - reward.mean()) * policy.log_prob(sampled)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"reward {reward.mean().item():.4f}")
