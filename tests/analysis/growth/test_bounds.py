"""Buffers that are still filling, against leaks that look like them. Model-labelled."""

import textwrap

import pytest

from tests.support.forked import diagnose_all

pytestmark = pytest.mark.full

LOOP = """\
import collections, random, types
import numpy as np
import torch

random.seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
{setup}
for step in range(80):
    x = torch.randn(64, 64)
    optimizer.zero_grad()
    model(x).pow(2).mean().backward()
    optimizer.step()
{body}
"""
BUFFER = """
class Buffer:
    def __init__(self, capacity):
        self.capacity, self.count, self.items, self.more = capacity, 0, [], []
    def __len__(self):
        return len(self.items)
    @property
    def room(self):
        return self.capacity
    def is_full(self):
        return len(self.items) >= self.room
    def add(self, x):
{}
buffer = Buffer({})
"""
ADD = "buffer.add(x)"


def buffer(add, capacity=3000):
    return BUFFER.format(textwrap.indent(add, " " * 8), capacity), ADD


# Set-up and body, and the words of the note.
BOUNDED = {
    "config_dict": (
        "items, config = [], {'replay': {'size': 3000}}",
        "items.append(x)\nif len(items) > config['replay']['size']: items.pop(0)",
        "3,000 items",
    ),
    "product": (
        "items, args = [], types.SimpleNamespace(envs=3, horizon=1000)",
        "items.append(x)\nitems = items[-args.envs * args.horizon :]",
        "3,000 items",
    ),
    "counted": (
        *buffer(
            "self.items.append(x)\nself.count += len(x)\n"
            "while self.count > self.capacity: self.count -= len(self.items.pop(0))",
            3000 * 64,
        ),
        "3,000 items",
    ),
    "parallel_lists": (
        *buffer(
            "if len(self.items) >= self.capacity: self.items.pop(0); self.more.pop(0)\n"
            "self.items.append(1); self.more.append(x)"
        ),
        "3,000 items",
    ),
    "property": (*buffer("if self.is_full(): del self.items[0]\nself.items.append(x)"), "could not be read"),
    "window_of_a_later_axis": (
        "keys = torch.zeros(64, 0, 64)",
        "keys = torch.cat([keys, x[:, None]], 1)[..., -3000:, :]",
        "3,000 items",
    ),
    "slots": ("slots = [None] * 3000", "slots[step] = x", "3,000 items"),
    "array_of_slots": ("slots = np.zeros(3000, object)", "slots[step] = (np.ones(2048), 0)", "3,000 items"),
    "one_for_each_task": (
        "tasks = collections.defaultdict(lambda: collections.deque(maxlen=750))",
        "tasks[step % 4].append(x)",
        "3,000 items",
    ),
}
DECLARED = ("slots", "array_of_slots", "one_for_each_task", "lbfgs")
# Set-up and body, and part of the holder.
LEAKS = {
    "no_capacity": (
        *buffer(
            "self.items.append(x)\nif self.capacity and len(self.items) > self.capacity: self.items.pop(0)",
            None,
        ),
        "buffer.items",
    ),
    "one_list_forgotten": (
        *buffer("self.items.append(1); self.more.append(x)\nif len(self) >= 8: self.items.clear()"),
        "buffer.more",
    ),
    "evicts_too_few": ("items = []", "items += [x, x + 1]\nif len(items) > 20: items.pop(0)", "items"),
    "blanks_between": ("items = []", "items += [x, None, None]", "items"),
    "one_for_each_episode": (
        "stacks = collections.defaultdict(lambda: collections.deque(maxlen=3000))",
        "stacks[step // 2].append(x)",
        "stacks",
    ),
}
LBFGS = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64))
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1)
    x, y = torch.randn(2, 256, 64)
    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - y).pow(2).sum()).backward()
        return loss
    for _ in range(60):
        optimizer.step(closure)
"""


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    scripts = {
        name: LOOP.format(setup=setup, body=textwrap.indent(body, "    "))
        for name, (setup, body, _) in (BOUNDED | LEAKS).items()
    }
    return diagnose_all(tmp_path_factory.mktemp("bounds"), scripts | {"lbfgs": LBFGS})


@pytest.mark.parametrize("name", [*BOUNDED, "lbfgs"])
def test_a_buffer_that_is_filling_is_no_leak_and_its_bound_is_given(findings, name):
    words = BOUNDED[name][2] if name in BOUNDED else "100 items"
    (first,) = (f for f in findings[name] if f.kind == "bounded" and words in f.summary)
    others = [finding for finding in findings[name] if finding is not first]
    # A limit that is only read from the source may never be applied.
    assert first.severity == ("note" if name in DECLARED else "warning")
    assert [finding for finding in others if finding.severity != "note"] == []


@pytest.mark.parametrize("name", LEAKS)
def test_a_bound_that_does_not_hold_hides_no_leak(findings, name):
    (leak,) = (finding for finding in findings[name] if finding.severity == "leak")
    assert LEAKS[name][2] in leak.holder
