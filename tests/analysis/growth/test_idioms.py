"""One loop, with one idiom added at a time. Model-labelled."""

import textwrap

import pytest

from tests.support.forked import diagnose_all, malloc_rates

pytestmark = pytest.mark.full

LOOP = """\
import collections, copy, heapq, random, types
import numpy as np
import torch
from torch import nn

random.seed(0)
model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range({layers})])
optimizer = torch.optim.Adam(model.parameters())
{setup}
for step in range(120):
    x = torch.randn(64, 32)
    out = model(x)
    loss = out.pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{body}
"""
AVERAGES = "shadow = {name: p.detach().clone() for name, p in model.named_parameters()}"
AVERAGING = "for name, p in model.named_parameters(): shadow[name] = 0.99 * shadow[name] + 0.01 * p"
METER = """
class Meter:
    total = count = 0
    def update(self, value):
        self.last = value
        self.total += value
        self.count += 1
        self.mean = self.total / self.count
meter = Meter()
"""
TREE = """
class Node:
    def __init__(self, parent):
        self.parent, self.children, self.state = parent, [], torch.rand(WIDTH)
def search():
    nodes = [Node(None)]
    for _ in range(8):
        nodes.append(Node(random.choice(nodes)))
        nodes[-1].parent.children.append(nodes[-1])
"""
FIGURE = """
def part(depth):
    fields = {name: part(depth - 1) for name in "abcde"} if depth else {"data": bytes(2048)}
    return types.SimpleNamespace(**fields)
figures = []
"""
DEEP = "model = nn.Sequential(*[model[0]] * 250); total = 0"
GRAPH, TENSORS, PYTHON = "retained-graph", "tensor-accumulation", "python-heap"

# Set-up and body; then, for a leak, its kind, part of its holder and its bytes per step.
# None is for rates that do not follow from shapes, which are measured in a run with no recorder.
LEAKS = {
    "few_averages": (AVERAGES, AVERAGING, GRAPH, "shadow", None),
    "many_averages": (AVERAGES, AVERAGING, GRAPH, "shadow", None),
    "total_of_a_deep_model": (DEEP, "total = total + loss", GRAPH, "global total", None),
    "meter": (METER, "meter.update(loss)", GRAPH, "meter.total", None),
    "checkpoints": (
        "kept = []",
        "if step % 30 == 29: kept.append(torch.rand(30_000))",
        TENSORS,
        "kept",
        4000,
    ),
    "at_random": ("kept = []", "if random.random() < 0.1: kept.append(x)", TENSORS, "kept", None),
    "many_numbers": ("seen = []", "seen.extend(out[0].tolist())", PYTHON, "seen", 32 * 32),
    "text": ("log = ''", "log += 'x' * 600", PYTHON, "log", 600),
    "hooks": ("", "model.register_forward_hook(lambda *_, x=x: None)", TENSORS, "_forward_hooks", 8800),
    "stale_state": (
        "",
        "optimizer.state[nn.Parameter(torch.ones(1024))] = {'exp_avg': torch.ones(1024)}",
        TENSORS,
        "optimizer.state",
        2 * 4096,
    ),
    "items_of_many_parts": (FIGURE, "figures.append(part(4))", PYTHON, "figures", 625 * 2300),
    "search_tree": (TREE + "WIDTH = 65_536", "search()", "reference-cycle", "Node", 9 * 4 * 65_536),
    "linked_namespaces": (
        "kept = None",
        "if step % 6 == 0: kept = types.SimpleNamespace(data=bytes(240_000), before=kept)",
        PYTHON,
        "kept",
        40_000,
    ),
    "linked_dicts": ("kept = None", "kept = {'data': bytes(9000), 'before': kept}", PYTHON, "kept", 9200),
    "new_attributes": (
        "box = types.SimpleNamespace()",
        "if step % 6 == 0: setattr(box, f'epoch{step}', torch.ones(60_000))",
        TENSORS,
        "box",
        40_000,
    ),
    "rebuilt_through_a_helper": (
        "def longer(old):\n    new = np.empty(len(old) + 512)\n    new[: len(old)] = old\n    return new\n"
        "seen = np.empty(0)",
        "grown = longer(seen)\nseen = grown\ndel grown",
        PYTHON,
        "seen",
        4096,
    ),
    "limit_that_is_raised": (
        "bank, limit = [], 50",
        "bank.append(x)\nif len(bank) > limit: bank.pop(0)\nif len(bank) == limit: limit *= 2",
        TENSORS,
        "bank",
        8600,
    ),
    "library_global": (
        "import this as library; library.cache = []; del library",
        "__import__('this').cache.append(x)",
        TENSORS,
        "this.cache",
        8600,
    ),
    "chained_window": (
        "recent = collections.deque(maxlen=5)",
        "recent.append((recent[-1] if recent else 0) + loss)",
        GRAPH,
        "recent",
        None,
    ),
}
HEALTHY = {
    "small_search_tree": (TREE + "WIDTH = 2048", "search()"),
    "sliding_window": ("bank = torch.empty(0, 32)", "bank = torch.cat([bank, out.detach()])[-20_000:]"),
    "best_three": ("best = []", "best = sorted([*best, (-step, copy.deepcopy(model))])[:3]"),
    "many_curves": ("curves = {i: [] for i in range(40)}", "for c in curves.values(): c.append(loss.item())"),
    "records": ("log = []", "log.append({str(i): loss.item() for i in range(3)} | {'step': step})"),
    "longer_arrays": ("", "padded = np.ones((step + 1, 4096))"),
    "longer_noisy_inputs": ("", "batch = torch.ones(step + 1, 4096)\nbatch = batch + 0.1"),
    "longer_padded_inputs": (
        "",
        "batch = torch.cat([torch.ones(step // 4 + 1, 4096), torch.zeros(1, 4096)])",
    ),
    "random_lists": ("", "frames = [np.ones(4096) for _ in range(random.randrange(1, 200))]"),
    "full_replay": (
        "replay = collections.deque([], 3000); replay.extend((np.ones(9), 0.0) for _ in range(3000))",
        "replay.extend((np.ones(random.randrange(1, 18)), random.random()) for _ in range(50))",
    ),
    "evicted": ("cache = {}", "cache[step] = x\nif len(cache) > 500: cache.pop(next(iter(cache)))"),
}
LIMITS_NOT_REACHED = ("sliding_window", "evicted")


RECURRENT = """
    import torch
    cell, head = torch.nn.GRU(4, 8).requires_grad_(False), torch.nn.Linear(8, 1)
    shift = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([shift], 0.1)
    state, average = None, torch.zeros(8)
    for _ in range(40):
        out, state = cell(torch.randn(3, 1, 4) + shift, state)
        average = 0.9 * average + 0.1 * (head.weight[0] * 2).tanh()
        head(out).sum().backward(retain_graph=True)
        optimizer.step()
"""


EVALUATION = """
    import time, torch
    from recorder import Recorder
    model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def evaluate():
        total, batches, began = 0, 0, time.monotonic()
        for _ in range(8):
            time.sleep(0.1)
            while batches < (time.monotonic() - began) * 50:  # At one pace, however busy the machine is.
                total += model(torch.randn(32, 64)).mean()
                batches += 1
            Recorder().start().snapshot()
    for step in range(40):
        model(torch.randn(2, 64)).sum().backward()
        optimizer.step()
        if step == 20:
            evaluate()
"""


def idioms():
    return {
        name: LOOP.format(
            layers=20 if name == "many_averages" else 2, setup=setup, body=textwrap.indent(body, "    ")
        )
        for name, (setup, body, *_) in (LEAKS | HEALTHY).items()
    }


@pytest.fixture(scope="module")
def rates(tmp_path_factory):
    unknown = {name: text for name, text in idioms().items() if name in LEAKS and LEAKS[name][-1] is None}
    return {name: leak[-1] for name, leak in LEAKS.items()} | malloc_rates(
        tmp_path_factory.mktemp("rates"), unknown
    )


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    return diagnose_all(
        tmp_path_factory.mktemp("idioms"), idioms() | {"recurrent": RECURRENT, "evaluation": EVALUATION}
    )


@pytest.mark.parametrize("name", LEAKS)
def test_a_leaking_idiom_is_the_one_leak(findings, rates, name):
    kind, holder, rate = *LEAKS[name][2:4], rates[name]
    (leak,) = (finding for finding in findings[name] if finding.severity == "leak")
    assert (leak.kind, holder in leak.holder) == (kind, True), leak
    assert rate / 1.7 <= leak.bytes_per_step <= rate * 1.7


def test_the_nodes_of_many_chains_are_sized_as_malloc_counts_them(findings, rates):
    (leak,) = (finding for finding in findings["many_averages"] if finding.severity == "leak")
    assert leak.bytes_per_step == pytest.approx(rates["many_averages"], rel=0.2)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_idiom_raises_no_alarm(findings, name):
    alarms = [(finding.severity, finding.kind) for finding in findings[name] if finding.severity != "note"]
    assert alarms == [("warning", "bounded")] * (name in LIMITS_NOT_REACHED)


def test_no_grad_is_advised_only_for_what_the_loss_is_not_computed_from(findings):
    fixes = {finding.holder: finding.fix for finding in findings["recurrent"] if finding.severity == "leak"}
    assert fixes.keys() == {"global state", "global average"}
    assert "no_grad" not in fixes["global state"] and "after optimizer.step()" in fixes["global state"]
    assert fixes["global average"].startswith("Update average under torch.no_grad()")


def test_graphs_that_an_evaluation_piles_up_and_releases_get_a_warning(findings):
    (warning,) = (finding for finding in findings["evaluation"] if finding.severity != "note")
    assert (warning.severity, warning.kind, warning.holder) == (
        "warning",
        "periodic",
        "evaluate() local total",
    )
