"""What the step log adds to a step: between traces, and during one. Also how long the analysis takes."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch

from memviewer.analysis.peak import anatomies
from memviewer.store import open_run
from recorder import native
from tests.support.cli import record
from tests.support.workloads import WORKLOADS

ROUNDS = 150
LONG_STEP = """
    import torch

    cell = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    optimizer = torch.optim.Adam(cell.parameters())
    for step in range(3):
        state = torch.ones(32, 8)
        for _ in range(17_000):
            state = cell(state)
        state.sum().backward()
        optimizer.step()
"""


def seconds(step):
    step()
    began = time.process_time()
    step()
    return time.process_time() - began


def ratios(hook, step):
    """Medians of paired steps, against the allocation hook alone."""
    waiting, tracing = [], []
    for _ in range(ROUNDS):
        alone = seconds(step)
        kinds = torch.nn.Module, torch.optim.Optimizer, torch.Tensor
        hook.open_steps(*kinds, torch._C._data_address, torch._C.DisableTorchFunction)
        waiting.append(seconds(step) / alone)
        hook.begin_trace(1 << 20)
        tracing.append(seconds(step) / alone)
        hook.close_steps()
    return statistics.median(waiting), statistics.median(tracing)


def main():
    torch.set_num_threads(1)
    hook, _ = native.install()
    for name, make in WORKLOADS.items():
        print(
            "{:24} between traces {:.3f}x, during one {:.2f}x".format(name, *ratios(hook, make())), flush=True
        )
    with tempfile.TemporaryDirectory() as folder:
        path = record(folder, LONG_STEP).path
        with open_run(str(path)) as run:
            began = time.process_time()
            anatomies(run)
            took, events = time.process_time() - began, run.tables.length("traced_events")
        print(
            f"100,000 allocations: {events:,} events, {path.stat().st_size:,} bytes, {took:.2f} s to analyse"
        )


if __name__ == "__main__":
    main()
