"""A dump names what holds each tensor, whatever lies in between."""

import pytest

from memviewer.store import open_run
from tests.support.cli import python, write_script

PROGRAM = """
    import collections, functools, gc, queue, sys, threading, types
    import numpy as np
    import torch
    from recorder import Recorder

    def block(number):
        return torch.ones(number * 4096, dtype=torch.uint8)

    class Slotted:
        __slots__ = ("kept", "unset")
        shared = [block(1)]

    def enclosing(kept):
        return lambda: kept

    def generating(kept):
        yield kept

    def failing(kept):
        raise ValueError

    @functools.lru_cache(8)
    def cached(number):
        return block(number)

    def defaults(kept=block(2)):
        pass

    def waiting():
        mine = block(3)
        ready.set()
        threading.Event().wait()

    ready = threading.Event()
    threading.Thread(target=waiting, daemon=True).start()
    ready.wait()
    slotted = Slotted()
    slotted.kept = block(4)
    closure, generator = enclosing(block(5)), generating(block(6))
    partial = functools.partial(print, block(7))
    cached(8)
    try:
        failing(block(9))
    except ValueError as caught:
        error = caught
    simple = queue.SimpleQueue()
    simple.put(block(10))
    iterator = iter([block(11)])
    array = block(12).numpy()[:8]
    objects = np.empty(1, object)
    objects[0] = block(13)
    pair = collections.namedtuple("Pair", "state action")(block(14), 0)
    view = block(15)[:4]
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(enclosing(block(16)))
    graph = (weight * torch.ones(17 * 1024)).sum()
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].register_buffer("mean", block(18))
    first = [block(19)]
    second = types.SimpleNamespace(same=[first[0][:]])
    replay = [(float(index), [index]) for index in range(int(sys.argv[1]))]

    def unfinished():
        yield block(21)
        filling.set()
        threading.Event().wait()

    filling = threading.Event()
    threading.Thread(target=lambda: tuple(unfinished()), daemon=True).start()
    filling.wait()
    half_made = [t for t in gc.get_objects() if type(t) is tuple and len(gc.get_referents(t)) < len(t)]
    one = block(20)
    many = [{"same": one[:]} for _ in range(2000)]
    del one
    with Recorder("run.h5") as recorder:
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        recorder.snapshot("now")
        gc.collect()
        print(len(gc.garbage))
"""

HOLDERS = {
    1: "global Slotted.shared[*]",
    2: "global defaults default kept",
    3: "waiting() local mine",
    4: "global slotted.kept",
    5: "global closure closure kept",
    6: "global generator > generating() local kept",
    7: "global partial.args[0]",
    8: "global cached.<cache>[*]",
    9: "global error.__traceback__ > failing() local kept",
    10: "global simple.<list>[*]",
    11: "global iterator.<list>[*]",
    12: "global array",
    13: "global objects[*]",
    14: "global pair.state",
    15: "global view",
    16: "global weight._backward_hooks[*] closure kept",
    17: "global graph",
    18: "global model[0].mean",
    19: "global first[*]",
    20: "global many[*]['same']",
}


WALKERS = [
    pytest.param(({"MEMVIEWER_NO_HOOK": None}, 1_000_000), id="in C", marks=pytest.mark.brief),
    pytest.param(({"MEMVIEWER_NO_HOOK": "1"}, 20_000), id="in Python", marks=pytest.mark.full),
]


@pytest.fixture(scope="module", params=WALKERS)
def found(tmp_path_factory, request):
    folder, (env, entries) = tmp_path_factory.mktemp("holders"), request.param
    done = python(write_script(folder, PROGRAM), entries, cwd=folder, env=env)
    assert done.stdout == "0\n", "a sample makes no garbage, which would keep the program's objects alive"
    with open_run(str(folder / "run.h5")) as run:
        (sample,) = (row for row in run.table("samples") if run.text(row["label"]) == "now")
        assert sample["complete"] == 1
        rows = run.sample_rows("holders", 0, int(sample["sample"]))
        storages = run.sample_rows("storages", 0, int(sample["sample"]))
        paths = {
            size / 4096: run.text(rows["path"][holder]) for size, holder in storages[["bytes", "holder"]]
        }
        yield run, {run.text(row["path"]): row for row in rows}, paths, entries


@pytest.mark.parametrize("number", HOLDERS, ids=HOLDERS.get)
def test_a_tensor_is_named_by_its_shortest_path(found, number):
    # From Python 3.13 on, a SimpleQueue has its items itself.
    assert found[2][number] in (HOLDERS[number], "global simple.<Tensor>" if number == 10 else None)


def test_a_view_pins_what_it_does_not_cover(found):
    assert found[1]["global view"]["pinned_bytes"] == 15 * 4096 - 4
    assert found[1]["global array"]["pinned_bytes"] == 12 * 4096 - 8


def test_a_storage_counts_once_and_its_second_path_is_given(found):
    run, rows, *_ = found
    assert run.text(rows["global first[*]"]["also"]) == "global second.same[*]"
    assert rows["global many"]["tensor_bytes"] == 20 * 4096


def test_each_entry_of_a_large_list_is_counted(found):
    _, rows, _, entries = found
    assert rows["global replay"]["items"] == rows["global replay[*][1]"]["objects"] == entries
    # A slot, a tuple, a float, a list with its own slot, and an int.
    assert rows["global replay"]["python_bytes"] == pytest.approx(entries * (8 + 64 + 32 + 64 + 32), rel=0.15)
