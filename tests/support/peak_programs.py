"""Programs whose peak is known.

peak_programs.py DEVICE NAME              run one
peak_programs.py DEVICE --truth NAME...   print their peaks as torch itself counts them, in JSON
peak_programs.py DEVICE --record NAME...  record each into NAME.h5
"""

import json
import os
import sys
import tempfile

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1] if __name__ == "__main__" else "cpu"
WIDTH, BLOCKS, ROWS, CLASSES = 32, 4, 2048, 1000
# A GPU's kernels are emulated and cost nothing, and its libraries' workspaces would hide a small step.
ROWS *= 1 if DEVICE == "cpu" else 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))  # in the block


class Net(nn.Module):
    def __init__(self, classes=4, reentrant=None):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, classes)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, device=DEVICE), torch.zeros(rows, dtype=torch.long, device=DEVICE)


def loss_of(model, rows=ROWS):
    x, y = batch(rows)
    return F.cross_entropy(model(x), y)  # the loss


def train(model, steps=4, kind=torch.optim.Adam, micro_batches=1, autocast=False, rows=ROWS, after=None):
    optimizer = kind([one for one in model.to(DEVICE).parameters() if one.requires_grad], lr=1e-3)
    for step in range(1, steps + 1):
        for _ in range(micro_batches):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = loss_of(model, rows)
            loss.backward()
        optimizer.step()  # the update
        optimizer.zero_grad()
        if after:
            after(step)


def plain():
    train(Net())


def many_classes():
    train(Net(CLASSES))


def accumulation():
    train(Net(), micro_batches=5)


def autocast():
    train(Net(), autocast=True)


def checkpointing():
    train(Net(reentrant=False))


def reentrant_checkpointing():
    train(Net(reentrant=True))


def wide(width=1024):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, 4 * width), nn.Linear(4 * width, 4))


def update():
    train(wide(), rows=2)


def frozen_and_tied():
    model = nn.Sequential(nn.Linear(WIDTH, 1024), *(nn.Linear(1024, 1024) for _ in range(3)))
    model[1].requires_grad_(False)
    model[3].weight = model[2].weight
    train(model, rows=2)


def mapped_weights():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(wide().state_dict(), f"{folder}/weights.pt")
        with torch.device("meta"):
            model = wide()
        model.load_state_dict(torch.load(f"{folder}/weights.pt", mmap=True), assign=True)
        train(model, rows=2)


def two_optimizers():
    actor, critic = Net().to(DEVICE), wide().to(DEVICE)
    optimizers = torch.optim.SGD(actor.parameters(), 0.1), torch.optim.Adam(critic.parameters())
    for _ in range(4):
        for model, optimizer in zip((actor, critic), optimizers, strict=True):
            loss_of(model, 2).backward()
            optimizer.step()
            optimizer.zero_grad()


def inference():
    model = Net().to(DEVICE).eval()
    with torch.inference_mode():
        for _ in range(4):
            model(batch(4 * ROWS)[0])


def evaluation():
    """One large batch, once, long after the first steps."""
    model = Net()

    def evaluate(step):
        if step == 40:
            with torch.no_grad():
                model(batch(4 * ROWS)[0])

    train(model, steps=45, rows=ROWS // 16, after=evaluate)


def closure():
    model = Net().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.step(lambda: loss_of(model).backward())


def by_hand():
    """No module and no optimizer."""
    weight = torch.randn(WIDTH, 512, device=DEVICE, requires_grad=True)
    for _ in range(4):
        (batch()[0] @ weight).tanh().pow(2).sum().backward()  # by hand
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None


def ddp():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    train(nn.parallel.DistributedDataParallel(wide().to(DEVICE)), rows=2)
    torch.distributed.destroy_process_group()


def compiled():
    model = Net()
    model.blocks[1] = torch.compile(model.blocks[1], backend="aot_eager", fullgraph=True)
    train(model)


def dies_in_backward():
    model = Net().to(DEVICE)
    x, y = batch()
    out = model(x)
    out.register_hook(lambda gradient: torch.empty(1 << 46, device=DEVICE))
    F.cross_entropy(out, y).backward()


def true_peak(program):
    if DEVICE != "cpu":
        survive(program)
        return torch.cuda.max_memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profiler:
        survive(program)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    alive = peak = 0
    clock = "start_ns" if hasattr(events[0], "start_ns") else "start_us"
    for event in sorted(events, key=lambda event: getattr(event, clock)()):
        alive += event.nbytes()
        peak = max(peak, alive)
    return peak


def survive(program):
    try:
        program()
    except RuntimeError:
        if not program.__name__.startswith("dies"):
            raise


def true_peaks(names):
    # The profiler misses a block that one of gloo's threads frees, as happens on a busy machine.
    return {name: min(true_peak_in_a_child(name) for _ in range(4 if name == "ddp" else 1)) for name in names}


def true_peak_in_a_child(name):
    """So that no program inherits another's memory."""
    read, write = os.pipe()
    if not (child := os.fork()):
        os.write(write, str(true_peak(globals()[name])).encode())
        os._exit(0)
    os.close(write)
    peak = int(os.read(read, 64))
    os.waitpid(child, 0)
    return peak


def record(names):
    from recorder import Recorder

    for name in names:
        if not (child := os.fork()):
            with Recorder(f"{name}.h5"):
                globals()[name]()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, name


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[2] in ("--truth", "--record"):
        import torch._dynamo  # Every optimizer imports it.

        print(json.dumps((true_peaks if sys.argv[2] == "--truth" else record)(sys.argv[3:])))
    else:
        globals()[sys.argv[2]]()
