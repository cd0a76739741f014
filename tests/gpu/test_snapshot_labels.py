"""The labels in a snapshot that torch itself wrote."""

import pytest

from memviewer.analysis.allocator.facts import own_frame
from memviewer.store.allocator import allocators
from memviewer.store.snapshots import import_snapshot
from tests.support.gpu import MIB, run_on_gpu, torch_is_at_least

PROGRAM = """
    import torch
    memory = torch.cuda.memory
    memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    memory._set_memory_metadata("encoder")
    with torch.profiler.record_function("load"):
        weight = torch.empty(1 << 20, device="cuda", requires_grad=True)
    memory._set_memory_metadata("")
    memory._annotate_tensor(weight, "trained")
    torch.empty(1 << 20).pin_memory()
    with torch.autograd.detect_anomaly(check_nan=False):
        squares = weight * weight
        squares.sum().backward()
    memory._dump_snapshot("dump.pickle")
    print(weight.data_ptr(), weight.grad.data_ptr())
"""


@pytest.mark.skipif(not torch_is_at_least("2.14"), reason="an older torch lacks some of these labels")
def test_labels_forward_lines_and_pinned_history_are_kept(tmp_path):
    weight, gradient = map(int, run_on_gpu(tmp_path, PROGRAM).stdout.split())
    run = import_snapshot(tmp_path / "dump.pickle")
    (allocator,) = allocators(run)
    assert allocator.labels(weight) == [("metadata", "encoder"), ("scope", "load"), ("annotation", "trained")]
    state = allocator.last()
    line = own_frame(run.stack(state.blocks["stack"][state.find(gradient)])).line
    assert "squares =" in PROGRAM.splitlines()[line]
    assert run.table("pinned_steps")["allocated_bytes"].tolist() == [0, 4 * MIB, 0]
