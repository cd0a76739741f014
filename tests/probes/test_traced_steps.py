"""Steps are traced whole, for a bounded time, and the program does not notice."""

import numpy as np
import pytest

from memviewer.analysis.peak import anatomies
from memviewer.analysis.peak.traces import traces_of
from memviewer.store import open_run
from recorder.format.traced import EventKind, Mode
from tests.support.cli import python, record

pytestmark = pytest.mark.full

UNNOTICED = """
    import hashlib
    import torch
    from torch import nn
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    head = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2), nn.Linear(32, 4))
    graphs = []
    compiled = torch.compile(head, backend=lambda graph, inputs: graphs.append(0) or graph, fullgraph=True)
    parameters = [*layer.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, foreach=True)
    digest = hashlib.sha256()

    def note(*tensors):
        for tensor in tensors:
            digest.update(tensor.detach().numpy().tobytes())

    for step in range(8):
        optimizer.zero_grad()
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                hidden = layer(torch.randn(4, 6, 32))
            out = compiled(hidden.float())
            out.prod(-1).sum().backward()
        note(out, *(parameter.grad for parameter in parameters))
        optimizer.step()
        if step in (0, 5):  # The second begins a trace from within an operator. Both take the fused path.
            with torch.no_grad():
                note(layer.eval()(torch.randn(4 + 100 * step, 6, 32)))
            layer.train()
    note(torch.get_rng_state())
    print(digest.hexdigest(), len(graphs), dict(counters["frames"]), dict(counters["graph_break"]))
"""


@pytest.fixture(scope="module")
def unnoticed(tmp_path_factory):
    return record(tmp_path_factory.mktemp("unnoticed"), UNNOTICED)


def test_outputs_gradients_random_numbers_and_dynamos_graphs_are_those_of_a_plain_run(unnoticed):
    assert unnoticed.done.stdout == python(unnoticed.script).stdout != ""
    with open_run(str(unnoticed.path)) as run:
        assert len(traces_of(run, 0)) >= 2 and not len(run.table("gaps"))


def test_a_trace_has_the_calls_of_modules_their_inputs_autocast_and_the_optimizers_options(unnoticed):
    with open_run(str(unnoticed.path)) as run:
        trace = traces_of(run, 0)[0]
        listed = run.table("traced_modules")
        names = {row["module"]: (run.text(row["model"]), run.text(row["name"])) for row in listed}
        rows, allocations = trace.rows, trace.where(EventKind.ALLOC)

        def of(kind, name):
            return [
                at
                for at in trace.where(kind)
                if names[rows["module"][at]] == ("TransformerEncoderLayer", name)
            ]

        # Two steps of two micro-batches, and an evaluation whose fused kernel calls no inner module.
        assert (len(of(EventKind.ENTER, "")), len(of(EventKind.ENTER, "linear1"))) == (5, 4)
        told = of(EventKind.INPUT, "linear2")[0]
        made = allocations[(allocations < told) & (rows["address"][allocations] == rows["address"][told])][-1]
        assert np.prod(list(map(int, run.text(rows["shape"][made]).split("x")))) == 4 * 6 * 64
        assert rows["item_bytes"][made] == 2 and rows["flags"][made] & Mode.AUTOCAST_ENABLED
        optimizer = run.table("traced_optimizers")[0]
        assert run.text(optimizer["class_name"]) == "Adam" and "foreach=True" in run.text(
            optimizer["options"]
        )
        assert optimizer["parameters"] == 12 + 4


def test_a_leak_that_makes_a_new_peak_at_every_step_is_traced_for_few_of_them(tmp_path):
    recording = record(
        tmp_path,
        """
        import torch

        weight, kept = torch.ones(8, requires_grad=True), []
        optimizer = torch.optim.SGD([weight], 0.1)
        for step in range(1500):
            kept.append(torch.empty(1 << 15))
            (weight * 2).sum().backward()
            optimizer.step()
        """,
    )
    with open_run(str(recording.path)) as run:
        assert (run.table("traced_events")["kind"] == EventKind.STEP).sum() < 150
        (peak,) = anatomies(run)
        assert peak.run_peak_bytes == pytest.approx(1500 << 17, rel=1e-4)
        assert 0.75 * peak.run_peak_bytes < peak.bytes <= peak.run_peak_bytes
        assert peak.by_line[0].site.line == recording.line("kept.append")


def test_a_step_of_100000_allocations_is_traced_whole(tmp_path):
    recording = record(
        tmp_path,
        """
        import torch

        cell = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
        optimizer = torch.optim.Adam(cell.parameters())
        for step in range(3):
            state = torch.ones(32, 8)
            for _ in range(17_000):
                state = cell(state)
            state.sum().backward()
            optimizer.step()
        """,
    )
    with open_run(str(recording.path)) as run:
        trace = traces_of(run, 0)[-1]
        first, second = trace.where(EventKind.STEP)[-2:]
        assert (trace.kinds[first:second] == EventKind.ALLOC).sum() > 100_000
        assert (trace.kinds[first:second] == EventKind.ENTER).sum() == 3 * 17_000
        (peak,) = anatomies(run)
        assert peak.bytes == peak.run_peak_bytes and peak.unlisted_bytes == 0
        assert (peak.blocks[0].count, peak.blocks[0].operation) == (17_000, "tanh")


def test_a_process_that_is_killed_in_its_first_step_leaves_its_peak(tmp_path):
    recording = record(
        tmp_path,
        """
        import os, sys, time
        import torch

        class Stuck(torch.nn.Module):
            def forward(self, x):
                wide = x.repeat(1, 64)
                session = sys._memviewer_session
                while not session.in_turn(session.each_probe, "on_tick", time.time()):  # as the timer would
                    pass
                os.kill(os.getpid(), 9)

        model = torch.nn.Sequential(torch.nn.Linear(64, 64), Stuck())
        model(torch.ones(1024, 64))
        """,
        code=None,
    )
    peak = recording.report["anatomy"][0]
    assert (peak["step"], peak["phase"], peak["by_module"][0]["name"]) == (1, "forward", "1")
    assert (peak["blocks"][0]["bytes"], peak["by_category"]["parameters"]) == (16 << 20, 4 * 65 * 64)


def test_a_forked_trainer_is_traced_its_loaders_workers_are_not_and_shared_batches_are_inputs(tmp_path):
    recording = record(
        tmp_path,
        """
        import multiprocessing
        import torch

        def train():
            model = torch.nn.Linear(4096, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x in torch.utils.data.DataLoader([torch.ones(4096)] * 640, 64, num_workers=1):
                model(x).sum().backward()
                optimizer.step()

        child = multiprocessing.get_context("fork").Process(target=train)
        child.start()
        child.join()
        """,
    )
    (peak,) = recording.report["anatomy"]
    (trainer,) = (one for one in recording.report["processes"] if one["step_source"] == "optimizer")
    assert peak["pid"] == trainer["pid"] and peak["bytes"] == peak["run_peak_bytes"]
    assert peak["by_category"]["inputs"] == pytest.approx(
        2 * 64 * 4096 * 4, rel=0.001
    )  # the last and the next


def test_a_trace_of_many_small_steps_keeps_nothing_for_each(tmp_path):
    program = """
        import sys, torch
        weight, blocks = torch.zeros(4, requires_grad=True), []
        for step in range(1000):
            weight.sum().backward()
            if step in (100, 999):
                blocks.append(sys.getallocatedblocks())
        print(blocks[1] - blocks[0])
    """
    recorded = record(tmp_path, program)
    with open_run(recorded.path) as run:
        assert run.table("traced_events")["step"].max() > 500
    assert int(recorded.done.stdout) < 10 * 900
