"""Seeded training programs, with or without one injected leak of known kind, size and start."""

import random
import textwrap
from typing import NamedTuple

PROGRAM = """\
import collections, ctypes, functools, random, types
import numpy as np
import torch
from torch import nn

random.seed({seed})
torch.manual_seed({seed})
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
model = nn.Sequential(nn.Linear(16, {width}), nn.{activation}(), nn.Linear({width}, 1))
optimizer = torch.optim.{optimizer}(model.parameters(), lr=1e-3)
{setup}
for step in range({steps}):
    x = torch.randn({batch}, 16)
    loss = model(x).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{body}
"""
# Set-up, and a statement that keeps `{value}` under the name `{name}`.
HOLDERS = [
    ("{name} = []", "{name}.append({value})"),
    ("{name} = {{}}", "{name}[step] = {value}"),
    ("{name} = collections.deque()", "{name}.append(({value}, step))"),
    ("{name} = collections.defaultdict(list)", "{name}[step % 3].append({value})"),
    ("box = types.SimpleNamespace({name}=[])", "box.{name}.append({{'step': step, 'data': {value}}})"),
    ("model.{name} = []", "model.{name}.append(types.SimpleNamespace(data={value}))"),
    ("def keep(value, {name}=[]):\n    {name}.append(value)", "keep({value})"),
    ("{name} = None", "{name} = types.SimpleNamespace(data={value}, before={name})"),
]
# What is kept, with `{floats}` numbers of 4 bytes, and the kind of leak that this makes.
VALUES = [
    ("torch.rand({floats})", "tensor-accumulation"),
    ("torch.rand({floats})[:2]", "view-pins-storage"),
    ("(torch.rand({floats}) * model[2].bias).sum()", "retained-graph"),
    ("np.ones({floats}, np.float32)", "python-heap"),
    ("torch.from_numpy(np.ones({floats}, np.float32))", "tensor-accumulation"),
    ("random.randbytes(4 * {floats})", "python-heap"),
]
# Set-up, statement, kind, and whether a name holds it.
WHOLE_LEAKS = [
    (
        "{name} = torch.zeros(0)",
        "{name} = torch.cat([{name}, torch.rand({floats})])",
        "tensor-accumulation",
        True,
    ),
    ("{name} = 0", "{name} = {name} + (torch.rand({floats}) * model[2].bias).sum()", "retained-graph", True),
    ("", "ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.rand({floats})))", "tensor-accumulation", False),
    ("", "ctypes.memset(libc.malloc(4 * {floats}), 1, 4 * {floats})", "native", False),
]
# What healthy programs do with memory. `{floats}` is a size, `{period}` a fraction of the run.
HABITS = [
    ("curve = []", "curve.append(loss.item())"),
    ("records = []", "records.append({{'step': step, 'loss': loss.item()}})"),
    ("replay = collections.deque(maxlen={period})", "replay.append((torch.rand({floats}), step))"),
    ("frames = collections.deque(maxlen=100 * {period})", "frames.append(np.ones({floats} // 8))"),
    ("epoch = []", "epoch.append(torch.rand({floats}))\nif step % {period} == 0: epoch.clear()"),
    ("rollout = []", "rollout.append(np.ones({floats}))\nif len(rollout) > {period}: rollout = []"),
    ("window = []", "window = [*window, torch.rand({floats})][-{period}:]"),
    ("", "padded = torch.ones(random.randint(1, 20) * {floats})"),
    ("", "longer = torch.ones(random.randint(step // 3, step) + 1, 256)"),
    ("", "image = np.ones(random.randint(1, 20) * {floats})"),
    ("", "if step == {period} * 2: average = torch.rand(50 * {floats})"),
    ("", "if step % {period} == 0: scores = [torch.rand({floats}) for _ in range(20)]"),
    ("masks = {{}}", "masks.setdefault(random.randrange(8), torch.rand({floats}))"),
    ("ring = np.zeros(({period}, {floats}))", "ring[step % {period}] = 1"),
    ("corpus = [str(word) for word in range(200_000)]", "word = random.choice(corpus)"),
    ("table = functools.lru_cache({period})(lambda key: torch.rand({floats}))", "table(step)"),
]


class Leak(NamedTuple):
    kind: str
    holder: str | None
    rate: float
    """Bytes of data per step. Headers and autograd nodes add up to 2 KiB to each thing that is kept."""
    start: int


def program(seed, leaking):
    """Its text and its leak, which adds at least 4 KiB a step and 4 MiB in all."""
    draw = random.Random(seed)
    steps, parts, leak = round(10 ** draw.uniform(1.9, 3)), [], None
    for setup, body in draw.sample(HABITS, draw.randint(1, 3)):
        sizes = {"floats": round(10 ** draw.uniform(3, 4.7)), "period": steps // draw.randint(3, 12)}
        parts.append((setup.format(**sizes), body.format(**sizes)))
    if leaking:
        start, every = draw.choice((0, 0, draw.randrange(steps // 2))), draw.choice((1, 1, 1, 3, steps // 20))
        least = max(8192, (4 << 20) / (steps - start))
        floats = round(least * 10 ** draw.uniform(0.05, 1) * every / 4)
        name = draw.choice(("kept", "history", "cache", "buffer", "outputs", "state"))
        if draw.random() < 0.3:
            setup, body, kind, named = draw.choice(WHOLE_LEAKS)
            value = ""
        else:
            (setup, body), (value, kind), named = draw.choice(HOLDERS), draw.choice(VALUES), True
        words = {"name": name, "floats": floats, "value": value.format(floats=floats)}
        body = f"if step >= {start} and step % {every} == 0: {body.format(**words)}"
        parts.insert(draw.randint(0, len(parts)), (setup.format(**words), body))
        leak = Leak(kind, name if named else None, 4 * floats / every, start)
    text = PROGRAM.format(
        seed=seed,
        steps=steps,
        width=draw.choice((32, 256)),
        batch=draw.choice(("8", "64", "random.randint(4, 128)")),
        activation=draw.choice(("ReLU", "Tanh", "SiLU")),  # GELU caches a kernel for each batch size
        optimizer=draw.choice(("SGD", "Adam", "RMSprop")),
        setup="\n".join(setup for setup, _ in parts),
        body=textwrap.indent("\n".join(body for _, body in parts), "    "),
    )
    return text, leak


def faults(findings, leak):
    """What the findings get wrong about a program, as a set of words."""
    leaks = [finding for finding in findings if finding.severity == "leak"]
    if leak is None:
        warned = any(finding.severity == "warning" and finding.kind != "contention" for finding in findings)
        return {"false leak"} if leaks else {"false warning"} if warned else set()
    if not leaks:
        return {"missed"}
    first = leaks[0]
    checks = {
        "holder": leak.holder in (first.holder or "") if leak.holder else first.holder is None,
        "kind": first.kind == leak.kind,
        "rate": abs(first.bytes_per_step / leak.rate - 1) <= 0.25,
        "second leak": len(leaks) == 1,
    }
    return {name for name, holds in checks.items() if not holds}
