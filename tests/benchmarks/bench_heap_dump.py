"""Time a dump of the whole heap beside guppy3 and pympler, and measure the memory that each takes.

Usage: python tests/benchmarks/bench_heap_dump.py
Each figure is from a process of its own. memviewer's is all of `Recorder.snapshot()`, with its rows written.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 3
HEAPS = {"a plain trainer": 0, "with five million more objects": 1_000_000}
"""Transitions in a replay buffer, of five objects each."""


def status(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


def with_memviewer():
    from recorder import Recorder

    return Recorder("run.h5").start().snapshot


def with_guppy3():
    import guppy

    heapy = guppy.hpy()
    return lambda: heapy.heap().size


def with_pympler():
    from pympler import muppy

    return muppy.get_objects


TOOLS = {"memviewer": with_memviewer, "guppy3": with_guppy3, "pympler": with_pympler}


def measure(tool, transitions):
    import torch

    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 16, 64)).sum().backward()
    optimizer.step()
    replay = [(float(number), [number + 1000], str(number)) for number in range(transitions)]
    dump = TOOLS[tool]()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # The peak of resident memory starts again.
    before, began = status("VmRSS"), time.perf_counter()
    dump()
    print(json.dumps([time.perf_counter() - began, status("VmHWM") - before]), flush=True)
    return replay


def medians(tool, transitions):
    results = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, tool, str(transitions)]
            results.append(
                json.loads(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)
            )
    return [statistics.median(column) for column in zip(*results, strict=True)]


def main():
    passed = True
    for heap, transitions in HEAPS.items():
        found = {tool: medians(tool, transitions) for tool in TOOLS}
        for tool, (seconds, size) in found.items():
            print(f"{heap}: {tool} takes {seconds:.2f} s and {size / 2**20:.0f} MiB", flush=True)
        seconds, size = found.pop("memviewer")
        passed &= all(2 * seconds <= theirs[0] and size < theirs[1] for theirs in found.values())
    return 0 if passed else 1


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        sys.exit(main())
