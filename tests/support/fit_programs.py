"""Seeded models that can be trained with each change that `memviewer fit` predicts.

    fit_programs.py DEVICE JOBS

JOBS is a JSON list of objects: the arguments of `train`, and `record`, a path, for one that is to be
recorded. Each runs in a child of its own. Their true peaks are printed in JSON; null is out of memory.
"""

import contextlib
import json
import os
import random
import sys
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import peak_programs

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-4),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=1e-4, momentum=0.9),
    "adam": lambda parameters: torch.optim.AdamW(parameters, lr=1e-4),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=1e-4, fused=True),
}


class Block(nn.Module):
    """`compute(x, *layers)` is its forward pass."""

    def __init__(self, compute, *layers):
        super().__init__()
        self.compute, self.layers = compute, nn.ModuleList(layers)

    def forward(self, x):
        return self.compute(x, *self.layers)


class Model(nn.Module):
    def __init__(self, stem, blocks, head, loss):
        super().__init__()
        self.stem, self.blocks, self.head, self.loss = stem, nn.ModuleList(blocks), head, loss

    def forward(self, x, y):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.loss(self.head, x, y)


def activation(draw):
    return draw.choice((nn.ReLU, nn.Tanh, nn.SiLU, nn.GELU))()


def classify(head, x, y):
    return F.cross_entropy(head(x).flatten(0, -2), y.flatten())


def contrast(head, x, y):
    z = F.normalize(head(x), dim=1)
    return F.cross_entropy(z @ z.T / 0.1, torch.arange(len(z), device=z.device))


def perceptron(draw, scale, loss=classify):
    width, wider = draw.choice((64, 128, 256)) * scale, draw.choice((1, 2, 4))
    residual, drop = draw.random() < 0.5, draw.choice((0, 0.1))

    def compute(x, norm, up, act, down, dropout):
        return x + dropout(down(act(up(norm(x))))) if residual else act(down(act(up(x))))

    def block():
        layers = nn.Linear(width, wider * width), activation(draw), nn.Linear(wider * width, width)
        return Block(compute, nn.LayerNorm(width) if residual else nn.Identity(), *layers, nn.Dropout(drop))

    model = Model(
        nn.Linear(20, width), [block() for _ in range(draw.randint(2, 6))], nn.Linear(width, 50), loss
    )
    return model, lambda n: (torch.randn(n, 20), torch.zeros(n, dtype=torch.long))


def contrastive(draw, scale):
    return perceptron(draw, scale, contrast)


def transformer(draw, scale):
    width, heads = draw.choice((32, 64, 96)) * scale, draw.choice((2, 4, 8))
    length, words = draw.choice((32, 64, 100)) * scale, draw.choice((100, 2000)) * scale
    explicit = draw.random() < 0.5

    def compute(x, norm, qkv, out, norm2, mlp):
        q, k, v = qkv(norm(x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if explicit:
            mixed = torch.softmax(q @ k.transpose(-1, -2) / 4, dim=-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + out(mixed.transpose(1, 2).flatten(2))
        return x + mlp(norm2(x))

    def block():
        mlp = nn.Sequential(nn.Linear(width, 4 * width), activation(draw), nn.Linear(4 * width, width))
        attention = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        return Block(compute, *attention, nn.LayerNorm(width), mlp)

    blocks = [block() for _ in range(draw.randint(2, 5))]
    model = Model(nn.Embedding(words, width), blocks, nn.Linear(width, words), classify)
    return model, lambda n: (torch.zeros(n, length, dtype=torch.long),) * 2


def convolutional(draw, scale):
    channels, side = draw.choice((16, 32)) * scale, draw.choice((16, 32)) * scale
    residual = draw.random() < 0.5

    def compute(x, first, norm, act, second):
        y = second(act(norm(first(x))))
        return act(x + y if residual else y)

    def block():
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        return Block(compute, first, nn.BatchNorm2d(channels), nn.ReLU(), second)

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    model = Model(
        nn.Conv2d(3, channels, 3, padding=1), [block() for _ in range(draw.randint(2, 4))], head, classify
    )
    return model, lambda n: (torch.randn(n, 3, side, side), torch.zeros(n, dtype=torch.long))


def recurrent(draw, scale):
    """Time comes before the batch."""
    width, length = draw.choice((64, 128)) * scale, draw.choice((16, 32))

    def compute(x, cell):
        states = [None]
        for row in x:
            states.append(cell(row, states[-1]))
        return torch.stack(states[1:])

    blocks = [Block(compute, nn.GRUCell(width, width)) for _ in range(draw.randint(2, 3))]
    model = Model(nn.Linear(12, width), blocks, nn.Linear(width, 5), classify)
    return model, lambda n: (torch.randn(length, n, 12), torch.zeros(length, n, dtype=torch.long))


KINDS = {one.__name__: one for one in (perceptron, transformer, convolutional, contrastive, recurrent)}


def train(device, kind, seed, batch_size, checkpoint=False, bf16=False, optimizer="adam", accumulate=False):
    # A GPU's kernels are emulated and cost nothing, and its libraries' workspaces would hide a small step.
    model, batch = KINDS[kind](random.Random(seed), 1 if device == "cpu" else 4)
    for block in model.blocks if checkpoint else ():
        block.forward = checkpointed(block.forward)
    stepper = OPTIMIZERS[optimizer](model.to(device).parameters())
    for _ in range(3):
        for _ in range(1 + accumulate):
            inputs = [tensor.to(device) for tensor in batch(batch_size)]
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = model(*inputs)
            loss.backward()
        stepper.step()
        stepper.zero_grad()


def checkpointed(forward):
    return lambda x: checkpoint(forward, x, use_reentrant=False)


def true_peak(train, device, record=None, **arguments):
    from recorder import Recorder

    if record:
        with Recorder(record):
            train(device, **arguments)
            time.sleep(device == "cuda")  # Emulated steps end before the driver's figures have been read.
        return None
    peak_programs.DEVICE = device
    return peak_programs.true_peak(lambda: train(device, **arguments))


def in_a_child(train, device, job):
    read, write = os.pipe()
    if not (child := os.fork()):
        peak = None
        with contextlib.suppress(torch.OutOfMemoryError):
            peak = true_peak(train, device, **job)
        os.write(write, json.dumps(peak).encode())
        os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with open(read) as pipe:
        return json.load(pipe)


def main(train):
    import torch._dynamo  # Every optimizer imports it.

    torch.set_num_threads(1)
    print(json.dumps([in_a_child(train, sys.argv[1], job) for job in json.loads(sys.argv[2])]))


if __name__ == "__main__":
    main(train)
