"""What recording costs at the extremes: empty steps, many workers, and a very large program.

Usage: python tests/benchmarks/bench_scale.py [empty|workers|objects|tensors|graph ...]
Each program runs plainly and then recorded. The two with workers take turns epoch by epoch, since the cost of
a fork drifts on a virtual machine by more than recording adds.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support.cli import MEMVIEWER, environment, python, record, write_script

ROUNDS = 3
EMPTY = """
    import json, time, torch

    class Idle(torch.optim.Optimizer):
        def step(self):
            pass

    optimizer = Idle([torch.zeros(1, requires_grad=True)], {})
    for steps in (50_000, 100_000):
        began = time.process_time()
        for _ in range(steps):
            optimizer.step()
    print(json.dumps({"µs a step": (time.process_time() - began) / steps * 1e6}))
"""
WORKERS = """
    import time, torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(2048, 64), batch_size=32, num_workers=2)
    print(flush=True)
    while input():
        began = time.monotonic()
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        print(time.monotonic() - began, flush=True)
"""
EPOCHS = 100
LARGE = """
    import json, psutil, time, torch

    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(model.parameters())
    {}
    began = now = time.monotonic()
    longest = [0.0, 0.0]
    while (before := now) < began + 30:
        optimizer.zero_grad()
        model(torch.randn(256, 64)).sum().backward()
        optimizer.step()
        now = time.monotonic()
        longest[before > began + 10] = max(longest[before > began + 10], (now - before) * 1000)
    figures = *longest, psutil.Process().memory_info().rss / 2**20
    print(json.dumps(dict(zip(("ms, longest early step", "ms, longest after 10 s", "MiB"), figures))))
"""
PROGRAMS = {
    "empty": (EMPTY, ROUNDS),
    "workers": (WORKERS, ROUNDS),
    "objects": (LARGE.format("corpus = [[str(n), [n + 0.5]] for n in range(1_250_000)]"), 1),
    "tensors": (LARGE.format("buffer = [torch.zeros(4) for _ in range(500_000)]"), 1),
    "graph": (LARGE.format("total = sum(model.bias.sum() for _ in range(100_000))"), 1),
}


def in_turns(script):
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "bufsize": 0}
    programs = {
        subprocess.Popen([*prefix, script], cwd=script.parent, env=environment(), **how): {"s in the loop": 0}
        for prefix in ([sys.executable], [*MEMVIEWER, "run"])
    }
    for program in programs:
        program.stdout.readline()
    for _ in range(EPOCHS):
        for program, figures in programs.items():
            program.stdin.write(b"go\n")
            figures["s in the loop"] += float(program.stdout.readline())
    for program, figures in reversed(programs.items()):
        began = time.monotonic()
        program.communicate(b"\n")
        figures["s to exit"] = time.monotonic() - began
    return list(programs.values())


def both_ways(text):
    with tempfile.TemporaryDirectory() as folder:
        script = write_script(folder, text)
        if text is WORKERS:
            return in_turns(script)
        return [json.loads(done.stdout) for done in (python(script), record(folder, text).done)]


def main(names):
    print("Targets: 30 µs more for an empty step, and 1.10x with 200 workers")
    print(f"{'':34}{'plain':>22}{'recorded':>22}")
    for name in names:
        text, rounds = PROGRAMS[name]
        results = [both_ways(text) for _ in range(rounds)]
        for figure in results[0][0]:
            ways = ([pair[way][figure] for pair in results] for way in (0, 1))
            cells = (f"{statistics.median(way):.1f} ({min(way):.1f} to {max(way):.1f})" for way in ways)
            print(f"{name:10}{figure:24}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
        if text is WORKERS:
            ratios = (recorded["s in the loop"] / plain["s in the loop"] for plain, recorded in results)
            print(f"{name:10}{'ratio of each round':24}", *(f"{ratio:.3f}" for ratio in ratios))


if __name__ == "__main__":
    main(sys.argv[1:] or PROGRAMS)
