"""Holders that need a line or a repair of their own. Model-labelled."""

import textwrap

import pytest

from memviewer.analysis.diagnosis import diagnose
from memviewer.store.core.holder_paths import lies_under
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run
from tests.support.forked import diagnose_all

pytestmark = pytest.mark.full

LOOP = """\
import collections, copy, io, itertools, queue, threading, warnings
import torch
from torch import nn

warnings.simplefilter("ignore")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
optimizer = torch.optim.Adam(model.parameters())
def batches():
    while True:
        yield torch.randn(64, 64)
{setup}
for step, x in zip(range({steps}), {data}):
    loss = model(x).pow(2).mean()
    {backward}
    optimizer.step()
{body}
"""
USUAL = {"setup": "", "body": "", "data": "batches()", "steps": 60}
USUAL["backward"] = "optimizer.zero_grad(); loss.backward()"
AVERAGING = """
target = copy.deepcopy(model).requires_grad_(False)
def average(source, copied):
    for new, old in zip(source.parameters(), copied.parameters()):
        old.copy_(0.99 * old + 0.01 * new)
"""
REMEMBERING = """
def remembering():
    served = []
    for x in batches():
        served.append(x)
        yield x
"""
REPLACING = """
old = model[0].weight
optimizer.param_groups[0]["params"][0] = model[0].weight = nn.Parameter(old.detach().clone())
"""
ATTENDING = """
past = torch.zeros(0, 64)
def attend(earlier, new):
    keys = torch.cat([earlier, new])
    return keys
"""
HIDING = """
class Hidden(queue.SimpleQueue):
    pass
hidden = Hidden()
"""
BATCH = 64 * 64 * 4

# What differs from the usual loop; bytes per step; and parts of the holder, a cited line and the fix.
LEAKS = {
    "target_network": (
        {"setup": AVERAGING, "body": "average(model, target)"},
        (None, "global target[", "old.copy_", "target[0].bias"),
    ),
    "gradients": ({"backward": "loss.backward(create_graph=True)"}, (None, ".grad", "", "set_to_none")),
    "replaced_parameter": ({"body": REPLACING}, (4 * BATCH, "optimizer.state", "", "that were replaced")),
    "default_argument": (
        {"setup": "def keep(x, seen=[]):\n    seen.append(x)", "body": "keep(x)"},
        (BATCH, "keep default seen[*]", "seen.append", "Use None"),
    ),
    "new_layers": (
        {"setup": "heads = nn.ModuleList()", "body": "heads.append(nn.Linear(64, 64))"},
        (BATCH, "global heads", "heads.append", "__init__"),
    ),
    "unread_queue": (
        {"setup": "frames = queue.Queue()", "body": "frames.put(x.numpy().copy())"},
        (BATCH, "frames.queue[*]", "frames.put", "maxsize"),
    ),
    "thread_local": (
        {"setup": "local = threading.local()\nlocal.trace = []", "body": "local.trace.append(x)"},
        (BATCH, "global local.trace[*]", "local.trace.append", "local.trace"),
    ),
    "text_in_memory": (
        {"setup": "log = io.StringIO()", "body": "log.write('x' * 4000)"},
        (4000, "global log", "log.write", "log"),
    ),
    "generator_of_the_loop": (
        {"setup": REMEMBERING, "data": "remembering()"},
        (BATCH, "remembering() local served[*]", "served.append", "Clear served"),
    ),
    "cycle_of_the_loop": (
        {"data": "itertools.cycle(batches())"},
        (BATCH, "itertools.cycle", "", "yield from"),
    ),
    "tee": (
        {"setup": "data, spare = itertools.tee(batches())", "data": "data", "steps": 300},
        (BATCH, "global spare", "torch.randn", "spare"),
    ),
    "cache_under_other_names": (
        {"setup": ATTENDING, "body": "past = attend(past, x)"},
        (BATCH, "global past", "torch.cat", "own past"),
    ),
    "subclass_of_a_native_class": (
        {"setup": HIDING, "body": "hidden.put(x)"},
        (BATCH, "global hidden", "torch.randn", "hidden"),
    ),
    "filled_by_a_method": (
        {"setup": "metric = collections.UserDict()", "body": "metric.update({step: x})"},
        (BATCH, "metric.data[*]", "metric.update", "its reset()"),
    ),
    "rows_of_a_batch": (
        {"setup": "rows = []", "body": "rows += list(model(x))"},
        (3 * BATCH + 64 * 380, "global rows[*]", "rows +=", "detach"),
    ),
    "copied_rows_of_a_batch": (
        {"setup": "rows = []", "body": "rows += [row.sum() for row in model(x * 2).view(4, -1)]"},
        (None, "global rows[*]", "rows +=", "detach"),
    ),
    "items_of_uneven_size": (
        {
            "setup": "kept = []",
            "body": "kept += [torch.ones(4096 * (torch.rand(1) < 0.05)) for _ in range(40)]",
        },
        (None, "global kept[*]", "kept +=", "Clear kept"),
    ),
    "new_optimizers": (
        {
            "setup": "old = []",
            "body": "old.append(optimizer)\noptimizer = torch.optim.Adam(model.parameters())",
        },
        (4 * BATCH, "global old[*]", "old.append", "Clear old"),
    ),
}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    parts = {name: USUAL | changes for name, (changes, _) in LEAKS.items()}
    scripts = {n: LOOP.format_map(p | {"body": textwrap.indent(p["body"], "    ")}) for n, p in parts.items()}
    return diagnose_all(tmp_path_factory.mktemp("advice"), scripts)


@pytest.mark.parametrize("name", LEAKS)
def test_one_mistake_is_one_finding_with_its_line_and_repair(findings, name):
    rate, holder, line, fix = LEAKS[name][1]
    (leak,) = (finding for finding in findings[name] if finding.severity == "leak")
    assert holder in leak.holder and fix in leak.fix
    assert rate is None or rate / 1.5 <= leak.bytes_per_step <= rate * 1.5
    assert not line or any(line in site.source for site in leak.sites[:3] if site.user)


def test_an_older_search_that_met_its_deadline_does_not_pass_for_a_release():
    tables, me = MemoryTables(), {"process": 0}
    tables.add("processes", [{**me, "time": 0, "role": "main"}])
    tables.add("steps", [{**me, "step": 74, "time": 74}])
    for sample, step in enumerate((10, 14, 18, 25, 32, 74)):
        whole = step < 74
        when = {**me, "sample": sample, "step": step, "time": step}
        tables.add("samples", [{**when, "trigger": "step", "complete": whole, "python_blocks": 0}])
        sizes = dict.fromkeys(("retained_bytes", "python_bytes"), (step if whole else 20) << 16)
        where = {"holder": 0, "path": "global figures", "origin": "user", "type": "list", "objects": 1}
        tables.add("holders", [{**when, **where, **sizes, "items": step}])
    (leak,) = diagnose(Run(tables, "run"))
    assert (leak.severity, leak.holder, leak.bytes_per_step) == ("leak", "global figures", 1 << 16)


def test_a_path_does_not_lie_under_one_that_only_starts_alike():
    paths = ("global losses", "global losses[*]", "global losses.last", "global losses_of_today", None)
    assert [lies_under(path, "global losses") for path in paths] == [True, True, True, False, False]
