import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(0)


def load_image(sample):
    sample["image"] = np.random.default_rng(sample["seed"]).random((64, 128), dtype=np.float32)
    return sample


class Pages(Dataset):
    def __init__(self, count):
        self.annotations = [{"seed": i, "label": i % 4} for i in range(count)]

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        sample = load_image(dict(self.annotations[index]))
        return sample["image"].ravel(), sample["label"]


model = nn.Linear(8192, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for images, labels in itertools.islice(DataLoader(Pages(50_000), batch_size=8, shuffle=True), 250):
    loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
