"""The CUDA probes, in tests that hold on a real card too. It needs 4 GiB free."""

import json

import pytest

from memviewer.analysis import allocator
from memviewer.store import open_run
from memviewer.store.allocator import allocator_of
from tests.support.gpu import MIB, machine, programs, record_on_gpu, run_on_gpu, torch_is_at_least

pytestmark = pytest.mark.gpu

PRELUDE = (
    programs.PRELUDE
    + """
    def allow(mebibytes):
        capacity = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(mebibytes * MIB / capacity)
"""
)
MODEL = """
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
    optimizer = torch.optim.Adam(model.parameters())

    def step(rows=256):
        output = model(torch.randn(rows, 1024, device="cuda"))
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()
        return output
"""


def recorded(folder, text, **how):
    return record_on_gpu(folder, PRELUDE + text, **how)


def plain(folder, text, **env):
    return json.loads(run_on_gpu(folder, PRELUDE + text, env=env).stdout)


def test_a_leak_is_named_with_its_holder_and_line(tmp_path):
    loop = """
    kept = []
    for _ in range(100):
        kept.append(step().detach().clone())
        time.sleep(0.02)
    """
    recording = recorded(tmp_path, MODEL + loop)
    (leak,) = recording.leaks
    assert (leak["device"], leak["holder"]) == ("cuda:0", "global kept[*]")
    assert leak["bytes_per_step"] == pytest.approx(MIB, rel=0.05)
    assert leak["sites"][0]["line"] == recording.line("kept.append")
    assert not [gap for gap in recording.report["gaps"] if gap["probe"].startswith("cuda")]


def test_the_ledger_adds_up_and_the_model_follows_the_trace(tmp_path):
    recording = recorded(tmp_path, MODEL + "    for _ in range(60): step(), time.sleep(0.1)")
    with open_run(str(recording.path)) as run:
        (totals,), what_if = allocator.devices(run), allocator.what_if(allocator_of(run, 0, "cuda:0"))
    assert sum(size or 0 for size in totals.ledger.parts.values()) == totals.ledger.capacity_bytes
    assert (totals.ledger.parts["outside"] or totals.ledger.parts["unsplit"]) > 100 * MIB
    assert what_if.exact and not recording.leaks


def test_peaks_are_true_per_step_and_the_programs_own_are_unchanged(tmp_path):
    loop = """
    peaks = []
    for size in (300, 500, 100, 200, 400, 50):
        block(size)
        step(), time.sleep(0.02)
        peaks.append(torch.cuda.max_memory_allocated())
    print(json.dumps([peaks, model[0].weight.sum().item()]))
    """
    recording = recorded(tmp_path, MODEL + loop)
    assert json.loads(recording.done.stdout) == plain(tmp_path, MODEL + loop)
    with open_run(str(recording.path)) as run:
        rows = run.table("device_steps")
    peaks = {step: rows["peak_bytes"][rows["step"] == step][0] for step in (3, 5)}
    assert peaks[5] - peaks[3] == pytest.approx(300 * MIB, abs=30 * MIB)


def test_a_caught_oom_in_forward_is_put_down_to_activations(tmp_path):
    loop = """
    allow(1024)
    step()
    try:
        step(60_000)
    except torch.cuda.OutOfMemoryError:
        pass
    step()
    """
    document = recorded(tmp_path, MODEL + loop).report
    (oom,) = document["ooms"]
    assert (oom["cause"], oom["requested_bytes"], document["ended"]) == ("activations", 60_000 * 4096, "exit")


def test_an_oom_in_adams_first_step_is_put_down_to_fixed_cost(tmp_path):
    program = """
    allow(1500)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 4096, device="cuda")).sum().backward()
    optimizer.step()
    """
    recording = recorded(tmp_path, program, code=1)
    assert (recording.report["ended"], recording.report["ooms"][0]["cause"]) == ("oom", "fixed-cost")
    assert any("A smaller batch won't help" in (finding["fix"] or "") for finding in recording.findings)


FRAGMENTS = """
    kept, fillers = [], []
    for _ in range(8):
        block(100)
        fillers.append(block(40))
        kept.append(torch.empty(2 * MIB, dtype=torch.uint8, device="cuda"))
        fillers.append(block(58))
    del fillers
    block(90)
"""


def test_forced_fragmentation_is_named_with_the_line_that_pins_segments(tmp_path):
    recording = recorded(tmp_path, "\n    allow(850)" + FRAGMENTS, code=1)
    (finding,) = (finding for finding in recording.findings if finding["kind"] == "oom")
    assert recording.report["ooms"][0]["cause"] == "fragmentation"
    assert recording.line("kept.append") in [site["line"] for site in finding["sites"]]


@pytest.mark.parametrize("setting", ["expandable_segments:True", "max_split_size_mb:128"])
def test_a_what_if_predicts_a_real_second_run(tmp_path, setting):
    program = (
        FRAGMENTS
        + """
    for size in range(130, 300, 17):
        block(size)
    print(torch.cuda.max_memory_reserved())
    """
    )
    with open_run(str(recorded(tmp_path, program).path)) as run:
        what_if = allocator.what_if(allocator_of(run, 0, "cuda:0"))
    predicted = next(one.peak_reserved_bytes for one in what_if.estimates if one.setting == setting)
    assert what_if.exact
    assert predicted == pytest.approx(plain(tmp_path, program, PYTORCH_CUDA_ALLOC_CONF=setting), rel=0.05)


def test_growth_outside_the_allocator_is_found(tmp_path):
    loop = """
    driver = ctypes.CDLL("libcuda.so.1")
    for _ in range(70):
        step()
        assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(16 * MIB)) == 0
        time.sleep(0.3)
    """
    found = [
        f
        for f in recorded(tmp_path, MODEL + loop).findings
        if (f["kind"], f["device"]) == ("native", "cuda:0")
    ]
    assert [finding["bytes_per_step"] for finding in found] == [pytest.approx(16 * MIB, rel=0.2)]


def test_no_context_is_started_by_the_recorder(tmp_path):
    program = """
    def contexts():
        return [torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count())]

    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    seen = []
    for start in (lambda: None, torch.cuda.init, lambda: torch.ones(1, device="cuda:0")):
        start()
        for _ in range(10):
            optimizer.step(), time.sleep(0.1)
        seen.append(torch.cuda.is_initialized() and contexts())
    print(json.dumps(seen))
    """
    devices = 1 if machine().has_card else 2  # a machine with cards shows all of its own
    seen = json.loads(recorded(tmp_path, program, devices=devices).done.stdout)
    count = len(seen[1])
    assert seen == [False, [False] * count, [True] + [False] * (count - 1)]


def test_the_programs_own_history_is_left_intact(tmp_path):
    loop = """
    torch.cuda.memory._record_memory_history(stacks="python")
    for _ in range(10):
        step()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    print(json.dumps([[event["action"], event["size"]] for event in trace if event["action"] != "snapshot"]))
    """
    assert json.loads(recorded(tmp_path, MODEL + loop).done.stdout) == plain(tmp_path, MODEL + loop)


WORKERS = """
    from torch.utils.data import DataLoader, Dataset

    class Rows(Dataset):
        def __init__(self):
            self.seen = []

        def __len__(self):
            return 120

        def __getitem__(self, index):
            self.seen.append(torch.ones(64, 1024))
            time.sleep(0.01)
            return torch.full((256, 1024), float(index))

    step()
    loader = DataLoader(Rows(), None, num_workers=1, pin_memory=True, multiprocessing_context="fork")
    order = []
    for batch in loader:
        order.append([batch[0, 0].item(), batch.is_pinned()])
        model(batch.cuda(non_blocking=True)).sum().backward()
        step()
    print(json.dumps([order, torch.cuda.max_memory_allocated()]))
"""


def test_a_worker_forked_after_cuda_started_is_recorded_and_leaves_the_device_alone(tmp_path):
    recording = recorded(tmp_path, MODEL + WORKERS)
    assert json.loads(recording.done.stdout) == plain(tmp_path, MODEL + WORKERS)
    assert "CUDA" not in recording.done.stderr and "Exception" not in recording.done.stderr
    (leak,) = recording.leaks
    assert (leak["process"], leak["device"]) == ("child", "cpu") and "seen" in leak["holder"]
    assert leak["sites"][0]["line"] == recording.line("self.seen.append")
    with open_run(str(recording.path)) as run:
        assert [one.name for one in run.processes()] == ["", "DataLoader worker"]
        assert set(run.table("device_steps")["process"]) == {0}
        assert (run.table("pinned_steps")["reserved_bytes"].max(initial=0) >= MIB) == torch_is_at_least("2.7")
    assert not [gap for gap in recording.report["gaps"] if gap["probe"].startswith("cuda")]
