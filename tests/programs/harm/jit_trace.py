"""torch.jit.trace of a small model, before any training."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
traced = torch.jit.trace(model, torch.randn(2, 8))
print(traced.inlined_graph)
