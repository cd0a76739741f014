"""Real gloo ranks under torchrun, of which rank 1 leaks."""

import os
import socket
import subprocess

import pytest

from memviewer.store import open_run
from tests.support.cli import MEMVIEWER, PATIENCE, environment, memviewer, python, report, write_script

pytestmark = pytest.mark.full

SCRIPT = """
    import contextlib, sys, torch
    import torch.distributed as dist
    from recorder import Recorder

    dist.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    if "fsdp" in sys.argv:
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    kept = []
    with contextlib.ExitStack() as stack:
        if "recorder" in sys.argv:
            stack.enter_context(Recorder("run.h5"))
        for step in range(80):
            out = model(torch.randn(128, 64))
            out.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 1:
                kept.append(out.detach())
        if dist.get_rank() == 0:
            stack.close()  # it must not wait for rank 1, which waits for it
        dist.barrier()
    dist.destroy_process_group()
"""
PARAMETER_BYTES = 4 * (65 * 256 + 257 * 256)


def torchrun(*words):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *words]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"--master-port={free.getsockname()[1]}"


def check(source, parameter_bytes=PARAMETER_BYTES):
    told = report(source)
    assert sorted((p["rank"], p["steps"]) for p in told["processes"] if p["steps"]) == [(0, 80), (1, 80)]
    (leak,) = (finding for finding in told["findings"] if finding["severity"] == "leak")
    assert leak["rank"] == 1 and "kept" in leak["holder"]
    assert leak["bytes_per_step"] == pytest.approx(128 * 256 * 4, rel=0.05)
    with open_run(source) as run:
        usage = run.table("usage")
        assert set(usage["parameter"][(usage["step"] > 1) & (usage["parameter"] > 0)].tolist()) >= {
            parameter_bytes
        }


def test_memviewer_run_follows_the_ranks(tmp_path, port):
    write_script(tmp_path, SCRIPT)
    memviewer("run", *torchrun(port, "--nproc-per-node=2", "train.py", "fsdp"), cwd=tmp_path)
    check(tmp_path / "run.h5", PARAMETER_BYTES // 2)


def test_a_recorder_on_every_rank_makes_one_file(tmp_path, port):
    write_script(tmp_path, SCRIPT)
    python(*torchrun(port, "--nproc-per-node=2", "train.py", "recorder"), cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["run.h5", "train.py"]
    check(tmp_path / "run.h5")


def test_two_launchers_open_as_one_run(tmp_path, port):
    write_script(tmp_path, SCRIPT)
    commands = [
        [*MEMVIEWER, "run", *torchrun(port, "--nnodes=2", f"--node-rank={node}", "train.py")]
        for node in (0, 1)
    ]
    launchers = [subprocess.Popen(command, cwd=tmp_path, env=environment()) for command in commands]
    try:
        assert [launcher.wait(PATIENCE) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert sorted(os.listdir(tmp_path)) == ["run-2.h5", "run.h5", "train.py"]
    check(tmp_path)
