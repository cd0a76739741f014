"""Records a few small programs and saves the pictures in this folder. Run it on an idle machine.

Its argument is a Python that has the CUDA build of torch. `make screenshots` sets one up.
"""

import os
import sys
import tempfile
from importlib import resources
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
os.environ["QT_QPA_PLATFORM"] = "offscreen"

from PySide6.QtWidgets import QSplitter  # noqa: E402

from memviewer.gui.app import application, save_picture, settle  # noqa: E402
from memviewer.gui.model.opening import Request  # noqa: E402
from memviewer.gui.preferences import Preferences  # noqa: E402
from memviewer.gui.window import Window  # noqa: E402
from tests.support.cli import execute, record, write_script  # noqa: E402
from tests.support.gpu import programs  # noqa: E402
from tests.support.gpu.emulator import emulated_environment  # noqa: E402

TRANSFORMER = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
            self.mlp = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
            self.norm = nn.LayerNorm(128)

        def forward(self, x):
            x = x + self.attention(x, x, x)[0]
            return x + self.mlp(self.norm(x))

    model = nn.Sequential(*(Block() for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(60):
        loss = model(torch.randn(8, 48 + step % 3 * 8, 128)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def picture(name, request, theme="light", arrange=lambda space: None):
    window = Window(Preferences(None))
    window.use_theme(theme)
    window.menuBar().hide()
    window.resize(1360, 800)
    window.show()
    window.open(request)
    settle(window)
    arrange(window.workspace)
    settle(window)
    save_picture(window, str(HERE / name))
    window.close()
    print(HERE / name)


def show_the_last_note(space):
    state = space.session.state
    state.change(pick=state.view.findings[-1])


def show_two_steps(space):
    state = space.session.state
    show_the_last_note(space)
    space.findChild(QSplitter, "recording").setSizes([200, 560])
    state.show(30, 32)
    state.move_cursor(30.5)
    state.use_axis("event")


def record_on_emulated_gpu(folder, python):
    script = write_script(folder, programs.PRELUDE + programs.LEAK_THEN_OOM)
    env = emulated_environment() | programs.SMALL_DEVICE
    execute(python, "-m", "memviewer", "run", "-o", "run.h5", script.name, cwd=folder, env=env, code=1)
    return folder / "run.h5"


def main(cuda_python):
    application()
    agent = (resources.files("memviewer.examples") / "catch.py").read_text()
    step = "        optimizer.step()\n"
    assert step in agent
    with tempfile.TemporaryDirectory() as top:
        leak, fixed, traced, gpu = (Path(top, name) for name in ("leak", "fixed", "traced", "gpu"))
        before = record(leak, agent).path
        picture("leak.png", Request((str(before),)))
        after = record(fixed, agent.replace(step, step + "        agent.saved_actions.clear()\n")).path
        after = after.rename(fixed / "fixed.h5")
        picture("compare.png", Request((str(before), str(after)), compare=True), arrange=show_the_last_note)
        run = record(traced, TRANSFORMER, options=["--trace-steps", "28:34"]).path
        picture("lifetimes.png", Request((str(run),), "lifetimes"), "dark", show_two_steps)
        run = record_on_emulated_gpu(gpu, os.path.abspath(cuda_python))
        picture("fragmentation.png", Request((str(run),), "fragmentation"))


if __name__ == "__main__":
    main(*sys.argv[1:])
