import torch
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class FusedCell(nn.LSTMCell):
    launch_shapes = []

    def unroll(self, inputs):
        record = {
            "dims": list(inputs.shape),
            "strides": list(inputs.stride()),
            "dtype": str(inputs.dtype),
            "tag": f"unroll/{inputs.numel()}",
        }
        self.launch_shapes.append(record)
        state = None
        for x in inputs:
            state = self(x, state)
        return state[0]


def worker(shared):
    cell, head = FusedCell(16, 32).to(device), nn.Linear(32, 1).to(device)
    optimizer = torch.optim.RMSprop([*cell.parameters(), *head.parameters()], lr=1e-3)
    for rollout in range(200):
        inputs = torch.randn(10, 4, 16, device=device)
        loss = F.mse_loss(head(cell.unroll(inputs)), inputs.mean((0, 2))[:, None])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        shared[0] = loss.item()


if __name__ == "__main__":
    shared = torch.zeros(1).share_memory_()
    process = mp.get_context("spawn").Process(target=worker, args=(shared,))
    process.start()
    process.join()
    print(f"loss {shared.item():.4f}")
    raise SystemExit(process.exitcode)
