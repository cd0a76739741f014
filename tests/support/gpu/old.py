"""Record a program on a stand-in for a GPU.

The program starts with `import stand_in` and calls `stand_in.start()`. From then on its tensors are still
computed on the CPU, but count as being on cuda:0, where the allocator model places them.
"""

import json
import shutil
from importlib import metadata
from pathlib import Path

from tests.support.cli import ROOT, record

MIB = 1 << 20
TORCH = tuple(map(int, metadata.version("torch").split(".")[:2]))
"""Before 2.11 the stand-in acts as 2.1 does. Before 2.4 it cannot follow tensors."""

LEAK_THEN_OOM = """
    import stand_in, torch
    stand_in.start()
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 64))
    optimizer = torch.optim.Adam(model.parameters())
    frames = []
    for step in range(1000):
        batch = torch.randn(300 + 100 * (step % 3), 256)
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        frames.append(torch.empty(3 << 20, dtype=torch.uint8))
        if step % 20 == 10:
            stand_in.gpu.wait_for_nvml()
"""


def gpu_environment(folder, **device):
    """See `stand_in.Device` and `pynvml` for the keywords."""
    # In a folder of this name the stand-in's frames count as a library's, as those of torch do.
    packages = Path(folder, "site-packages")
    shutil.copytree(Path(__file__).parent / "modules", packages, dirs_exist_ok=True)
    config = {"ledger": str(Path(folder, "driver.json")), **device}
    config["old"] = config.get("old") or TORCH < (2, 11)
    return {"PYTHONPATH": f"{packages}:{ROOT}", "STAND_IN": json.dumps(config)}


def record_on_gpu(folder, text=LEAK_THEN_OOM, *, options=(), code=0, env=None, **device):
    """`record_on_gpu(folder, code=1)` gives a run that leaks until it runs out of memory."""
    return record(
        folder, text, options=options, code=code, env=gpu_environment(folder, **device) | (env or {})
    )
