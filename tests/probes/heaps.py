"""Build a seeded heap whose tensor bytes are known by arithmetic, dump it, and free it holder by holder.

`python -m tests.probes.heaps SEED NODES NATIVE` writes SEED.h5, and prints for each variable what was made
for it and what torch's profiler saw freed when it was deleted with the other paths that the dump names.
"""

import collections
import gc
import json
import random
import sys
import threading
import types

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from memviewer.store import open_run
from recorder import export_snapshot

SMALL_STACK = 256 << 10
LEAF = torch.ones(1, requires_grad=True)


class Slotted:
    __slots__ = ("kept",)


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(context, leaf, saved, stored):
        context.save_for_backward(saved)
        context.stored = stored
        return leaf.clone()


class Maker:
    """Each method gives a value, and adds the bytes of its new buffers to `own` or to `borrowed`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.own = self.borrowed = 0

    def dense(self):
        elements = self.random.choice([1, 7, 300, 20_000]) * 4
        self.own += 4 * elements
        return torch.zeros(elements)

    def view(self):
        return self.dense()[1::2]

    def views(self):
        return list(self.dense().view(4, -1))

    def twice(self):
        tensor = self.dense()
        return tensor.detach(), tensor, tensor

    def storage(self):
        return self.dense().untyped_storage()

    def as_array(self):
        return self.dense().numpy()[1:]

    def on_array(self):
        array = np.zeros((3, self.random.choice([5, 9000])))
        self.borrowed += array.nbytes
        return [torch.from_numpy(row) for row in array[1:]]

    def on_bytes(self):
        memory = bytearray(4000)
        self.borrowed += len(memory)
        return torch.frombuffer(memory, dtype=torch.uint8), torch.frombuffer(
            memory, dtype=torch.uint8, offset=9
        )

    def sparse(self):
        count = self.random.randrange(1, 900)
        self.own += count * (2 * 8 + 4)
        indices = torch.zeros(2, count, dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, torch.ones(count), (4, 4), check_invariants=False)

    def with_gradient(self):
        tensor = self.dense().requires_grad_()
        tensor.grad = torch.zeros_like(tensor)
        self.own += 4 * len(tensor)
        return tensor

    def product(self):
        self.own += 4
        return (LEAF * self.dense()).sum()

    def indexed(self):
        self.own += 4 + 8 * 50
        return LEAF[torch.zeros(50, dtype=torch.int64)].sum()

    def written_into(self):
        tensor = self.dense()
        self.own += 4 * 2
        tensor[:2].add_(LEAF).mul_(torch.ones(2))
        return tensor

    def custom(self):
        self.own += 4
        return Keeping.apply(LEAF, self.dense(), self.dense())

    def packed(self):
        self.own += 4
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], lambda packed: packed[0]):
            return (LEAF * self.dense()).sum()

    def checkpointed(self):
        self.own += 4
        options = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint(lambda leaf, factor: (leaf * factor).sum(), LEAF, self.dense(), **options)

    def many(self):
        count = self.random.randrange(300, 900)
        self.own += 12 * count
        return [torch.zeros(3) for _ in range(count)]

    PLAIN = (dense, view, views, twice, as_array, sparse, with_gradient, product, indexed, written_into, many)
    NATIVE = (storage, on_array, on_bytes, custom, packed, checkpointed)
    """The walker in Python does not follow these to their ends."""

    def value(self, kinds, depth):
        if depth == 0:
            return self.random.choice(kinds)(self)
        parts = [self.value(kinds, depth - 1) for _ in range(self.random.randrange(1, 4))]
        return self.random.choice(WRAPPERS)(parts)


def in_slots(parts):
    holder = Slotted()
    holder.kept = parts
    return holder


def in_cycle(parts):
    holder = types.SimpleNamespace(parts=parts)
    holder.itself = holder
    return holder


def in_objects(parts):
    array = np.empty(2, object)
    array[0] = parts
    return array


def in_generator(parts):
    yield parts


def in_error(parts):
    try:
        raise ValueError(parts)
    except ValueError as error:
        return error.with_traceback(None)


WRAPPERS = (
    *(list, tuple, collections.deque, iter, in_slots, in_cycle, in_objects, in_generator, in_error),
    lambda parts: dict(enumerate(parts)),
    lambda parts: lambda: parts,
)


def counting():
    return torch.autograd.profiler.profile(profile_memory=True)


def build(seed, kinds, length):
    """Return the bytes that each variable has in torch's allocator, and in borrowed memory."""
    made, maker = {}, Maker(seed)
    with counting():  # It reports the freeing only of what it has seen made.
        for number in range(16):
            maker.own = maker.borrowed = 0
            globals()[f"held{number}"] = [maker.value(kinds, number % 3) for _ in range(3)]
            made[f"held{number}"] = maker.own, maker.borrowed
            if number % 4 == 0:
                globals()[f"second{number}"] = dict(enumerate(globals()[f"held{number}"]))
        head, factors = torch.zeros(100), [torch.ones(100) for _ in range(50)]
    head.add_(LEAF)
    for link in range(length - 1):
        head.mul_(factors.pop()) if link % 20 == 0 and factors else head.add_(1)
    globals()["chain"] = head
    return made | {"chain": (51 * 400, 0)}


def freed_by_deleting(names):
    with counting() as profile:
        for name in names:
            del globals()[name]
        gc.collect()
    events = profile.kineto_results.events()
    return -sum(event.nbytes() for event in events if event.name() == "[memory]")


def second_names(path, name):
    with open_run(path) as run:
        rows = [row for row in run.table("holders", 0) if run.text(row["path"]) == f"global {name}[*]"]
        others = [other for row in rows for other in run.text(row["also"]).splitlines()]
    variables = (other.removeprefix("global ").partition("[")[0] for other in others)
    return [variable for variable in dict.fromkeys(variables) if variable.startswith("second")]


def main(seed, length, is_native):
    gc.freeze()  # The collections below then need not go through torch.
    made = build(seed, Maker.PLAIN + Maker.NATIVE * is_native, length)
    gc.collect()
    export_snapshot(path := f"{seed}.h5")
    freed = {name: freed_by_deleting([name, *second_names(path, name)]) for name in made if name != "chain"}
    results = []
    threading.stack_size(SMALL_STACK)
    thread = threading.Thread(target=lambda: results.append(globals().pop("chain") is not None))
    thread.start()
    thread.join()
    print(json.dumps({"made": made, "freed": freed, "chain freed": results == [True]}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
