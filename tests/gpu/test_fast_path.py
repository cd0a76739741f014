"""A GPU's rows from the native hook, against torch's own counters in a plain run."""

import json

import numpy as np
import pytest

from memviewer.analysis.allocator.ledger import ledger_series
from memviewer.store import open_run
from tests.support.gpu import gpu_environment, record_on_gpu, run_on_gpu

pytestmark = pytest.mark.emulated

# The plain run resets its peaks at each step. The recorded one reads them only at the end.
PROGRAM = """
    import json, random, sys, torch

    random.seed(0)
    block = lambda size, device: torch.empty(size, dtype=torch.uint8, device=device)
    optimizer = torch.optim.SGD([torch.zeros(1, device="cuda", requires_grad=True)], 0.1)
    session, rows, kept = getattr(sys, "_memviewer_session", None), [], {}
    for step in range(1, 2001):
        for device in (0, 1):
            kept[device] = block(random.randrange(1, 300_000), device)
            block(random.randrange(1, 300_000), device)
        if step % 97 == 0:
            block((30 + step // 97) << 20, 1)
        if step % 211 == 0:
            torch.cuda.empty_cache()
        if step == 1800:
            with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
                block(40 << 20, 0)
        if step == 1900:
            del pool
        optimizer.step()
        if not session:
            rows.append([torch.cuda.memory_stats(device) for device in (0, 1)])
            torch.cuda.reset_peak_memory_stats(0), torch.cuda.reset_peak_memory_stats(1)
    names = [f"{kind}_bytes.all.{at}" for at in ("current", "peak") for kind in ("allocated", "reserved")]
    rows = [[[stats[name] for name in names] for stats in row] for row in rows]
    peaks = [torch.cuda.max_memory_allocated(device) for device in (0, 1)]
    print(json.dumps({"rows": rows, "peaks": peaks, "fast": session and session.loop.fast_path.steps()[0]}))
"""
COLUMNS = ["allocated_bytes", "reserved_bytes", "peak_bytes", "peak_reserved_bytes"]


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_bytes_and_peaks_are_torchs_own_at_every_step(tmp_path, settings):
    env = gpu_environment(devices=2) | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    plain = np.array(json.loads(run_on_gpu(tmp_path, PROGRAM, env=env).stdout)["rows"])
    recording = record_on_gpu(tmp_path, PROGRAM, env=env)
    printed = json.loads(recording.done.stdout)
    assert printed["fast"] > 1000
    assert printed["peaks"] == plain[:, :, 2].max(axis=0).tolist()
    with open_run(str(recording.path)) as run:
        table = run.table("device_steps")
        for index in (0, 1):
            rows = table[[run.text(name) == f"cuda:{index}" for name in table["device"]]]
            rows = rows[np.unique(rows["step"], return_index=True)[1]][-1999:]
            assert rows[COLUMNS].tolist() == list(map(tuple, plain[1:, index].tolist()))
            ledger = ledger_series(run, 0, f"cuda:{index}", between=(2, 2000))
            in_use = ledger.parts["requested"] + ledger.parts["rounding"]
            assert in_use.tolist() == plain[ledger.step - 1, index, 0].tolist()
    assert recording.leaks == []
