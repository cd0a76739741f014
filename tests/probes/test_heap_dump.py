"""Dumps are complete and exact, and leave the program as it was."""

import json

import pytest

from memviewer.store import open_run
from tests.support.cli import ROOT, python, record, write_script

IN_C, IN_PYTHON = {"MEMVIEWER_NO_HOOK": None}, {"MEMVIEWER_NO_HOOK": "1"}
HEAPS = [
    pytest.param((1, 200_000, IN_C), id="seed 1", marks=pytest.mark.brief),
    *(pytest.param((seed, 2000, IN_C), id=f"seed {seed}", marks=pytest.mark.full) for seed in (2, 3)),
    pytest.param((4, 5000, IN_PYTHON), id="seed 4 in Python", marks=pytest.mark.full),
]


def holders_in(path, label=None):
    """The rows of the last sample, or of the one with that label, by path; and its own row."""
    with open_run(str(path)) as run:
        sample = [row for row in run.table("samples", 0) if label in (None, run.text(row["label"]))][-1]
        pools = run.holder_pools(0)
        found = {}
        for row in run.sample_rows("holders", 0, int(sample["sample"])):
            fields = dict(zip(row.dtype.names, row.tolist(), strict=True))
            fields |= {
                "also": run.text(row["also"]).splitlines(),
                "pools": pools.get((row["sample"], row["holder"])),
            }
            found[run.text(row["path"])] = fields
        return found, sample


@pytest.fixture(scope="module", params=HEAPS)
def heap(tmp_path_factory, request):
    folder, (seed, nodes, env) = tmp_path_factory.mktemp("heap"), request.param
    done = python(
        "-m", "tests.probes.heaps", seed, nodes, int(env is IN_C), cwd=folder, env=env | {"PYTHONPATH": ROOT}
    )
    return json.loads(done.stdout) | {"holders": holders_in(folder / f"{seed}.h5")[0], "nodes": nodes}


def test_each_holder_has_exactly_the_tensor_bytes_that_were_made_for_it(heap):
    for name, (own, borrowed) in heap["made"].items():
        row = heap["holders"][f"global {name}"]
        assert row["tensor_bytes"] + row["saved_bytes"] == own + borrowed, name
        assert not borrowed or row["pools"].get("cpu", 0) == own, name


def test_removing_the_named_references_frees_that_much(heap):
    assert heap["freed"] == {name: own for name, (own, _) in heap["made"].items() if name != "chain"}


def test_every_node_of_a_long_chain_is_counted_and_it_is_still_freed_on_a_small_stack(heap):
    # The leaf's accumulator counts for the oldest graph that has it.
    assert heap["holders"]["global chain"]["nodes"] in (heap["nodes"], heap["nodes"] + 1)
    assert heap["chain freed"]


BEYOND_THE_PROGRAM = """
    import atexit, gc, json, torch, torch._dynamo
    from recorder import Recorder

    class Trial:
        def __init__(self):
            self.model = torch.nn.Linear(100, 100, bias=False)
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
            self.callback = self.run
        def run(self):
            self.optimizer.step()

    def batches():
        seen = [torch.zeros(30_000)]
        yield

    gc.disable()
    json.kept = [torch.zeros(20_000)]
    atexit.register(id, torch.zeros(40_000))
    with Recorder("run.h5") as recorder:
        for _ in range(3):
            Trial().run()
        for _ in batches():
            recorder.snapshot("now")
"""


@pytest.mark.parametrize(
    "env", [IN_C, pytest.param(IN_PYTHON, marks=pytest.mark.full)], ids=["in C", "in Python"]
)
def test_libraries_loops_and_garbage_have_their_own_roots(tmp_path, env):
    python(write_script(tmp_path, BEYOND_THE_PROGRAM), cwd=tmp_path, env=env)
    holders, _ = holders_in(tmp_path / "run.h5", "now")
    sizes = {path: row["tensor_bytes"] for path, row in holders.items() if row["parent"] < 0}
    # The recorder knows these optimizers by weak references, which make no root.
    assert sizes["cycle through Trial"] == 3 * 40_000
    assert sizes["global json.kept"] == 80_000
    assert sizes["the generator of a running loop"] == 120_000
    assert env is IN_PYTHON or 160_000 in [
        sizes[path] for path in sizes if path.endswith("native code holds")
    ]


SHARED = """
    import torch
    from recorder import export_snapshot

    items = [torch.zeros(1000) for _ in range(10)]
    by_number, as_views = dict(enumerate(items)), [item[:5] for item in items]
    batch = (data := {"train": torch.zeros(100, 100)})["train"][:2]
    export_snapshot("run.h5")
"""


def test_all_containers_that_share_items_are_named_and_a_slice_does_not_own_its_data(tmp_path):
    python(write_script(tmp_path, SHARED), cwd=tmp_path)
    holders, _ = holders_in(tmp_path / "run.h5")
    assert holders["global items"]["tensor_bytes"] == 40_000
    assert sorted(holders["global items[*]"]["also"]) == ["global as_views[*]", "global by_number[*]"]
    assert (holders["global data"]["tensor_bytes"], holders["global batch"]["tensor_bytes"]) == (40_000, 0)


TOO_LARGE = """
    import torch
    from recorder import export_snapshot

    rows = [(str(number),) for number in range(400_000)]
    agent = {"memory": {"frames": [torch.zeros(1000)]}}
    export_snapshot("run.h5")
"""


@pytest.mark.full
def test_the_walker_in_python_leaves_out_the_end_of_a_long_list_and_says_so(tmp_path):
    python(write_script(tmp_path, TOO_LARGE), cwd=tmp_path, env=IN_PYTHON)
    holders, sample = holders_in(tmp_path / "run.h5")
    assert (holders["global agent"]["tensor_bytes"], holders["global rows"]["items"]) == (4000, 400_000)
    with open_run(str(tmp_path / "run.h5")) as run:
        assert sample["complete"] == 0 and any(
            "left out" in run.text(why) for why in run.table("gaps")["reason"]
        )


FORKED = """
    import os, torch
    from recorder import export_snapshot

    def copied():
        with open("/proc/self/smaps_rollup") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("Private_Dirty"))

    rows = [(str(number), [number]) for number in range(1_000_000)]
    export_snapshot("parent.h5")
    if os.fork() == 0:
        before = copied()
        export_snapshot("run.h5")
        print(copied() - before, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif("sys.version_info >= (3, 14)", reason="Python writes to each object as it lists them")
def test_a_dump_in_a_forked_process_leaves_the_data_sets_pages_shared(tmp_path):
    done = python(write_script(tmp_path, FORKED), cwd=tmp_path, env=IN_C)
    size = holders_in(tmp_path / "run.h5")[0]["global rows"]["python_bytes"]
    assert size > 200e6 and int(done.stdout) < size / 8


RACING = """
    import threading, torch
    from recorder import Recorder

    leaf = torch.ones(200_000, requires_grad=True)
    shared = [torch.zeros(200_000) for _ in range(4)]
    running = True

    def change(tensor):
        while running:
            for _ in range(20):
                tensor[:100_000].mul_(leaf[:100_000].exp())
            tensor.detach_().set_(torch.zeros(200_000))

    def learn():
        while running:
            shared.append((leaf * 2).exp().sum())
            shared[-1].backward()
            shared.pop()
            leaf.grad = None

    threads = [threading.Thread(target=change, args=(one,)) for one in shared[:2]]
    threads.append(threading.Thread(target=learn))
    for thread in threads:
        thread.start()
    recorder = Recorder().start()
    for _ in range(25):
        recorder.snapshot()
    running = False
    for thread in threads:
        thread.join()
    print("done")
"""


@pytest.mark.full
def test_threads_that_change_tensors_and_graphs_meanwhile_come_to_no_harm(tmp_path):
    recording = record(tmp_path, RACING, env=IN_C)
    assert recording.done.stdout == "done\n" and "switched off" not in recording.done.stderr


FREED_UNDER_IT = """
    import ctypes, faulthandler, mmap, sys, torch
    from recorder import Recorder
    from recorder.probes.objects.torch_layout import torch_layout

    faulthandler.enable()
    with Recorder("run.h5") as recorder:
        tensor = torch.ones(3)
        field = ctypes.c_void_p.from_address(tensor._cdata + torch_layout().impl_storage)
        storage, field.value = field.value, mmap.PAGESIZE * 2
        recorder.snapshot("broken")
        field.value = storage
        recorder.snapshot("mended")
    print("alive", flush=True)
    ctypes.string_at(8)
"""


def test_a_read_of_memory_that_is_gone_ends_the_dump_and_not_the_program(tmp_path):
    done = python(write_script(tmp_path, FREED_UNDER_IT), cwd=tmp_path, env=IN_C, code=-11)
    assert done.stdout == "alive\n" and "Fatal Python error: Segmentation fault" in done.stderr
    assert holders_in(tmp_path / "run.h5", "broken")[1]["complete"] == 0
    assert holders_in(tmp_path / "run.h5", "mended")[0]["global tensor"]["tensor_bytes"] == 12
    with open_run(str(tmp_path / "run.h5")) as run:
        assert any("given up" in run.text(reason) for reason in run.table("gaps")["reason"])
