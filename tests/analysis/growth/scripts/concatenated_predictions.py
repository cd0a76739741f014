"""One tensor is made anew from its old self at every step."""

import torch
from torch import nn

model = nn.Linear(32, 256).eval()
predictions = torch.empty(0, 256)
with torch.no_grad():
    for _ in range(100):
        predictions = torch.cat([predictions, model(torch.randn(16, 32))])
