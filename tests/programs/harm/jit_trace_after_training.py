"""Train, then trace a model whose forward takes seconds, so that a timer fires inside the trace."""

import time
import warnings

import torch


class Slow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(20))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
            time.sleep(0 if self.training else 0.1)
        return x


torch.manual_seed(0)
model = Slow()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    optimizer.zero_grad()
    model(torch.randn(2, 8)).sum().backward()
    optimizer.step()
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    traced = torch.jit.trace(model.eval(), torch.randn(2, 8))
print(
    len(list(traced.inlined_graph.nodes())),
    "nodes;",
    sum(w.category is torch.jit.TracerWarning for w in seen),
    "TracerWarnings",
)
