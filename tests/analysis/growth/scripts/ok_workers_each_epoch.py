"""New forked workers every epoch, over a dataset in one array, with accumulated gradients."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(1920, 512))
model = nn.Linear(512, 8)
optimizer = torch.optim.AdamW(model.parameters())
log = []
for epoch in range(2):
    loader = DataLoader(data, batch_size=16, shuffle=True, num_workers=2, multiprocessing_context="fork")
    for index, (batch,) in enumerate(loader):
        loss = model(batch).pow(2).mean()
        loss.backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
            log.append({"epoch": epoch, "loss": loss.item(), "last": loss.detach()})
