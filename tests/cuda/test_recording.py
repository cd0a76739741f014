"""Training on the stand-in GPU, through the real session, journal, writer and report."""

import pickle

import numpy as np
import pytest

from memviewer.analysis.cuda.ledger import ledger_series
from memviewer.store import open_run
from memviewer.store.allocator import allocator_of
from recorder.format.objects import CATEGORIES
from tests.support.cli import memviewer, report
from tests.support.gpu.old import MIB, TORCH, record_on_gpu

pytestmark = pytest.mark.skipif(TORCH < (2, 4), reason="the stand-in cannot follow tensors")


@pytest.fixture(scope="module")
def leak(tmp_path_factory):
    return record_on_gpu(tmp_path_factory.mktemp("leak"), code=1, others=8 * MIB)


@pytest.fixture(scope="module")
def run(leak):
    with open_run(str(leak.path)) as opened:
        yield opened


def test_an_oom_is_put_down_to_the_leak_with_its_holder_and_line(leak):
    (found,) = leak.leaks
    (oom,) = (finding for finding in leak.findings if finding["kind"] == "oom")
    assert (
        (found["device"], found["holder"]) == ("cuda:0", "global frames[*]") == (oom["device"], oom["holder"])
    )
    assert found["sites"][0]["line"] == leak.line("frames.append")
    assert (leak.report["ended"], leak.report["ooms"][0]["cause"]) == ("oom", "leak")
    assert not [gap for gap in leak.report["gaps"] if gap["probe"].startswith(("cuda", "nvml"))]
    sizes = {figure["label"]: figure["bytes"] for figure in oom["figures"]}
    assert (sizes["outside the allocator"], sizes["other processes"]) == (24 * MIB, 8 * MIB)
    assert sum(sizes[name] for name in ("allocated", "cached", "free on the device")) + 32 * MIB == 256 * MIB


def test_the_ledger_adds_up_to_the_capacity_at_every_step(run):
    series = ledger_series(run, 0, "cuda:0")
    assert len(series.step) > 20
    assert (np.nansum(list(series.parts.values()), axis=0) == 256 * MIB).all()
    assert (np.median(series.parts["outside"]), np.median(series.parts["others"])) == (24 * MIB, 8 * MIB)


def test_a_block_shows_its_category_shape_and_holder(run):
    allocator = allocator_of(run, 0, "cuda:0")
    state = allocator.at_sample(allocator.samples[-1])
    weights = state.blocks[state.blocks["requested"] == 1024 * 256 * 4]
    assert sorted(CATEGORIES[index] for index in weights["category"]) == [
        "gradient",
        "optimizer",
        "optimizer",
        "parameter",
    ]
    assert {run.text(shape) for shape in state.storages["shape"][weights["storage"]]} == {"1024x256"}
    assert (state.storages["holder"][weights["storage"]] >= 0).all()


def test_the_first_steps_are_traced_and_a_few_more_once_growth_is_seen(run):
    trace = allocator_of(run, 0, "cuda:0").trace
    steps = [set(trace.events(window.start, window.stop)["step"].tolist()) for window in trace.windows]
    assert steps[0] == {0, 1, 2} and 2 <= len(steps) <= 5 and all(len(window) <= 3 for window in steps)


def test_an_export_bridges_the_gaps_and_pytorchs_tools_accept_it(leak, tmp_path):
    from torch.cuda import _memory_viz

    memviewer("export", leak.path, "--format", "torch-snapshot", "-o", path := tmp_path / "out.pickle")
    again, keys = (
        report(path),
        ("name", "reserved_bytes", "allocated_bytes", "segments", "largest_free_block_bytes"),
    )
    assert [again["devices"][0][key] for key in keys] == [leak.report["devices"][0][key] for key in keys]
    assert not any("final state" in warning["text"] for warning in again["warnings"])
    snapshot = pickle.loads(path.read_bytes())
    assert f"segments: {again['devices'][0]['segments']}" in _memory_viz.segsum(snapshot)
    assert "cudaMalloc" in _memory_viz.trace(snapshot)
    assert any("not recorded" in event.get("user_metadata", "") for event in snapshot["device_traces"][0])


ADAM = """
    import stand_in, torch
    stand_in.start()
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, width, bias=False) for width in (1024, 3072)))
    model.extend(torch.nn.Linear(3072, 3072, bias=False) for _ in range(2))
    optimizer = torch.optim.Adam(model.parameters())

    def closure(rows):
        model(torch.empty(rows, 1024)).sum().backward()

    try:
        optimizer.step(lambda: closure(34_000))
    except torch.cuda.OutOfMemoryError:
        pass
    closure(2)
    try:
        optimizer.step()
    except torch.cuda.OutOfMemoryError:
        print(sum(t.nbytes for state in optimizer.state.values() for t in state.values() if t.dim()))
        raise
"""


def test_an_oom_in_adams_first_step_is_fixed_cost_and_one_in_its_closure_is_not(tmp_path):
    recording = record_on_gpu(tmp_path, ADAM, code=1, capacity=300 * MIB)
    in_closure, in_update = recording.report["ooms"]
    parameters = (1024 * 1024 + 1024 * 3072 + 2 * 3072 * 3072) * 4
    assert in_closure["cause"] != "fixed-cost" and in_closure["requested_bytes"] == 34_000 * 1024 * 4
    assert in_update["cause"] == "fixed-cost"
    (finding,) = (f for f in recording.findings if f["kind"] == "oom" and "Adam.step()" in f["summary"])
    sizes = {figure["label"].removeprefix("of which "): figure["bytes"] for figure in finding["figures"]}
    assert sizes["parameters"] == sizes["gradients"] == parameters
    assert sizes["optimizer state not yet allocated"] == 2 * parameters - int(recording.done.stdout) > 0
    assert "A smaller batch won't help." in finding["fix"]


FAST_LEAK = """
    import stand_in, torch
    stand_in.start()
    weight = torch.nn.Parameter(torch.ones(8))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    table = torch.empty(150 << 20, dtype=torch.uint8)
    try:
        torch.empty(100 << 20, dtype=torch.uint8)
    except torch.cuda.OutOfMemoryError:
        del table
        torch.cuda.empty_cache()
    outputs = []
    while True:
        outputs.append(torch.empty(50 << 20, dtype=torch.uint8))
        weight.sum().backward()
        optimizer.step()
        stand_in.gpu.wait_for_nvml()
"""


def test_the_holder_is_named_for_a_large_tensor_and_for_a_leak_that_kills_in_four_steps(tmp_path):
    recording = record_on_gpu(tmp_path, FAST_LEAK, code=1)
    assert [oom["cause"] for oom in recording.report["ooms"]] == ["tensors", "leak"]
    holders = {finding["holder"] for finding in recording.findings if finding["kind"] == "oom"}
    assert (recording.report["steps"], holders) == (4, {"global table", "global outputs[*]"})
