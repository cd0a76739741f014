import re

import pytest

from tests.support.gpu import record_on_gpu, run_on_gpu

pytestmark = pytest.mark.emulated

PINNED_SEGMENTS = """
    import torch
    def block(mebibytes):
        return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
    kept, fillers = [], []
    for _ in range(11):
        block(150)
        fillers.append(block(70))
        kept.append(block(4))
        fillers.append(block(76))
    del fillers
    block(140)
    print(torch.cuda.max_memory_reserved())
"""


def test_the_advised_setting_saves_a_second_run_and_its_estimate_holds(tmp_path):
    report = record_on_gpu(tmp_path, PINNED_SEGMENTS, code=1).report
    (oom,) = report["ooms"]
    assert oom["cause"] == "fragmentation"
    variable, setting = re.search(r"Set (\w+)=(\S+)", oom["fix"]).groups()
    second = run_on_gpu(tmp_path, PINNED_SEGMENTS, env={variable: setting})
    estimates = {one["setting"]: one for one in report["devices"][0]["what_if"]["estimates"]}
    assert estimates[setting]["fits"] and not estimates["recorded settings"]["fits"]
    assert estimates[setting]["peak_reserved_bytes"] == pytest.approx(int(second.stdout), rel=0.05)


TRAINING = """
    import torch
    from torch import nn
    net = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)).cuda()
    optimizer = torch.optim.AdamW(net.parameters())
    for rows in (3000, 9000, 5000, 12_000, 7000, 14_000):
        optimizer.zero_grad()
        net(torch.ones(rows, 256, device="cuda")).square().mean().backward()
        optimizer.step()
    print(torch.cuda.max_memory_reserved())
"""


def test_each_estimate_matches_a_real_run_of_batches_that_vary(tmp_path):
    first = record_on_gpu(tmp_path, TRAINING, options=["--trace-steps", "0:6"], memory="8GiB")
    estimates = first.report["devices"][0]["what_if"]["estimates"]
    predicted = {one["setting"]: one["peak_reserved_bytes"] for one in estimates}
    assert predicted["recorded settings"] == int(first.done.stdout)
    for setting in ("expandable_segments:True", "max_split_size_mb:128"):
        second = run_on_gpu(tmp_path, TRAINING, env={"PYTORCH_CUDA_ALLOC_CONF": setting}, memory="8GiB")
        assert predicted[setting] == pytest.approx(int(second.stdout), rel=0.05)
