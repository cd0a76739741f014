"""The C extension by itself. test_builds.py runs these again under AddressSanitizer."""

import gc
import os
import random
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from recorder import native
from recorder.format.allocator import Action
from tests.support.workloads import WORKLOADS

_hook = pytest.importorskip("recorder.native._hook")
pytestmark = pytest.mark.brief


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.delenv(native.SWITCH, raising=False)
    gc.collect()
    yield native.install()[0]
    _hook.remove()


def here():
    return sys._getframe(1).f_lineno


def stack(tensor):
    return native.Stacks(_hook).get(_hook.find(tensor.untyped_storage().data_ptr())[1])


def own_line(tensor):
    return next(frame.line for frame in stack(tensor) if frame.file == __file__)


def drained_sizes():
    events = native.EVENT.iter_unpack(_hook.drain(0)[0])
    return [size if action == Action.ALLOC else -size for _, _, size, _, _, action in events]


def test_a_block_has_its_size_line_and_clock(hook):
    hook.advance(7)
    tensor, line = torch.ones(1000), here()
    size, _, clock = hook.find(tensor.data_ptr())
    assert (size, clock) == (4000, 7)
    assert stack(tensor)[0] == (__file__, line, "test_a_block_has_its_size_line_and_clock", True)


def test_the_whole_stack_is_the_one_that_python_sees(hook):
    def généré():
        yield torch.ones(3), sys._getframe().f_lineno, sys._getframe(1)

    ((tensor, line, frame),) = généré()
    expected = []
    while frame:
        expected.append((frame.f_code.co_filename, frame.f_code.co_name))
        frame = frame.f_back
    assert stack(tensor)[0][1:3] == (line, "généré")
    assert [(frame.file, frame.function) for frame in stack(tensor)[1:]] == expected


def test_backward_and_resizing_have_lines(hook):
    weight, grown = torch.ones(10, requires_grad=True), torch.empty(0)
    _, backward_line = (weight * 2).sum().backward(), here()
    _, resize_line = grown.resize_(100), here()
    assert (own_line(weight.grad), own_line(grown)) == (backward_line, resize_line)


def test_live_bytes_and_peak_are_exact_through_random_churn(hook):
    chance, live, peak = random.Random(0), [], 0
    start = hook.advance(0)[0]
    total = 0
    for turn in range(20_000):
        if live and chance.random() < (0.3 if turn < 10_000 else 0.6):
            total -= live.pop(chance.randrange(len(live))).nbytes()
        else:
            live.append(torch.UntypedStorage(chance.randrange(1, 500)))
            total += live[-1].nbytes()
            peak = max(peak, total)
    assert hook.advance(1) == (start + total, start + peak)
    assert hook.advance(2) == (start + total, start + total)
    listed = {address: size for address, size, _, _ in native.BLOCK.iter_unpack(hook.blocks(10**6)[0])}
    assert listed == {storage.data_ptr(): storage.nbytes() for storage in live}
    assert all(hook.find(address)[0] == size for address, size in listed.items())
    assert hook.blocks(len(live) - 1) is None


@pytest.mark.parametrize("name", ["Q ensemble, width 128", "LSTM rollout", "transformer"])
def test_allocations_and_frees_are_those_of_torch_profiler(hook, name):
    step = WORKLOADS[name]()
    hook.trace(10_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
        step()
    ours = drained_sizes()
    events = profile.profiler.kineto_results.events()
    theirs = [event.nbytes() for event in events if event.name() == "[memory]"]
    assert len(ours) > 600
    assert Counter(ours) == Counter(theirs)


def test_sampled_stacks_cover_every_line_of_a_loop_whose_period_is_the_rate(hook):
    make = eval("lambda: (" + "torch.empty(1),\n" * 8 + ")")
    hook.sample_stacks(8)
    kept = [tensor for _ in range(800) for tensor in make()]
    lines = Counter(stack(tensor)[0].line for tensor in kept if hook.find(tensor.data_ptr())[1])
    assert sorted(lines) == list(range(1, 9))
    assert all(60 < count < 140 for count in lines.values())
    assert hook.live_bytes() == 4 * len(kept)
    assert all(stack(torch.empty(1 << 14)) for _ in range(50))


def test_code_that_takes_a_dead_code_objects_address_gets_its_own_file(hook):
    for number in range(300):
        code = compile("torch.empty(1)", f"made_{number:03}.py", "eval")
        assert stack(eval(code))[0].file == f"made_{number:03}.py"
        del code


def test_a_deep_stack_keeps_its_innermost_frames(hook):
    def descend(depth):
        return descend(depth - 1) if depth else torch.empty(1)

    frames = stack(descend(300))
    assert 100 < len(frames) <= 128 and {frame.function for frame in frames} == {"descend"}


def test_threads_get_their_own_lines_and_lose_no_block(hook):
    results = []

    def work():
        for _ in range(3000):
            tensor, line = torch.ones(64) + 1, here()
        results.append((tensor, line))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [stack(tensor)[0][1:3] for tensor, _ in results] == [(line, "work") for _, line in results]
    assert hook.live_bytes() == 4 * 256


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_never_inherits_a_held_lock(hook):
    kept, stop = torch.empty(5), threading.Event()

    def churn():
        while not stop.is_set():
            torch.cat(torch.unbind_copy(torch.empty(200, 1)))

    # AddressSanitizer's own allocator may not survive a fork while another thread is in it.
    thread = threading.Thread(target=stop.wait if "asan" in os.environ.get("LD_PRELOAD", "") else churn)
    thread.start()
    try:
        for _ in range(10):
            if (pid := os.fork()) == 0:
                fresh = torch.UntypedStorage(7)
                os._exit((hook.find(kept.data_ptr())[0], hook.find(fresh.data_ptr())[0]) != (20, 7))
            deadline = time.monotonic() + 60
            while not (status := os.waitpid(pid, os.WNOHANG))[0]:
                time.sleep(0.005)
                if time.monotonic() > deadline:
                    os.kill(pid, 9)
            assert status[1] == 0
    finally:
        stop.set()
        thread.join()


def test_running_out_of_memory_raises_as_without_the_hook(hook):
    with pytest.raises(RuntimeError, match="allocate"):
        torch.empty(1 << 60, dtype=torch.uint8)
    assert stack(torch.empty(1))


def test_a_full_table_of_blocks_makes_sizes_unknown(hook):
    hook.remove()
    hook.install(10, 1000)
    kept = [torch.empty(1) for _ in range(20)]
    assert hook.live_bytes() is None and hook.advance(1) == (-1, -1)
    assert hook.counts()["lost_blocks"] == 10
    assert hook.find(kept[0].data_ptr()) and not hook.find(kept[-1].data_ptr())


def test_a_full_table_of_stacks_gives_no_line_and_not_a_wrong_one(hook):
    hook.remove()
    hook.install(1000, 100)
    kept = [eval(compile("torch.empty(1)", f"{number}.py", "eval")) for number in range(200)]
    files = [frames[0].file if (frames := stack(tensor)) else None for tensor in kept]
    assert files[0] == "0.py" and files[-1] is None
    assert all(file in (None, f"{number}.py") for number, file in enumerate(files))
    assert hook.counts()["stacks_ran_out"] and hook.live_bytes() == 800


def test_a_full_event_log_counts_what_it_lost(hook):
    hook.trace(3)
    for _ in range(2):
        torch.empty(1)
    assert drained_sizes() == [4, -4, 4]
    assert hook.counts()["lost_events"] == 1 and drained_sizes() == []


def test_removal_leaves_torch_as_it_was(monkeypatch):
    def protections():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[:2] for line in lines if "libc10" in line or "libtorch_cpu" in line]

    monkeypatch.delenv(native.SWITCH, raising=False)
    before, older = protections(), torch.ones(10)
    for _ in range(2):
        hook, _ = native.install()
        assert protections() == before
        younger = torch.ones(10)
        older = None
        assert hook.live_bytes() == 40
        hook.remove()
        older = younger + 1
        assert protections() == before
        assert hook.live_bytes() is None and hook.counts()["allocations"] == 0
    assert older.sum() == 20


def test_the_switch_turns_it_off(monkeypatch):
    monkeypatch.setenv(native.SWITCH, "1")
    with pytest.raises(native.Unavailable, match=native.SWITCH):
        native.install()
