import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class CaptionShards(Dataset):
    def __init__(self):
        self.captions = [(b"%07d" % i) * 120 for i in range(153600)]

    def __len__(self):
        return 150

    def __getitem__(self, shard):
        rows = [self.captions[i][:32] for i in range(shard * 1024, (shard + 1) * 1024)]
        return torch.from_numpy(
            np.frombuffer(b"".join(rows), dtype=np.uint8).reshape(-1, 32) / np.float32(255)
        )


def main():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for x in DataLoader(CaptionShards(), batch_size=None, num_workers=1, multiprocessing_context="fork"):
        x = x.to(device)
        loss = F.mse_loss(model(x), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
