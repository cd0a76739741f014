"""The window following a real run: how far behind it is, and whether 100,000 steps slow or swell it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
os.environ["QT_QPA_PLATFORM"] = "offscreen"

from PySide6.QtCore import QTimer

from memviewer.gui.app import application
from memviewer.gui.model.opening import Request
from memviewer.gui.preferences import Preferences
from memviewer.gui.window import Window
from tests.support.cli import MEMVIEWER, environment, wait_until, write_script

STEPS = 100_000
PARTS = 5
LOOP = f"""
    import time, torch
    from recorder import Recorder
    kept = []
    with Recorder("run.h5") as recorder:
        for step in range({STEPS}):
            kept.append(torch.ones(256))
            time.sleep(0.0008)
            recorder.step(loss=1 / (step + 1))
"""


class Look(NamedTuple):
    step: int
    lag: float
    memory: float
    ui_seconds: float
    all_seconds: float
    frames: int


def follow(path):
    """Looks at the window's lanes every 50 ms, whatever it is doing, until the run has ended."""
    app, window, looks, frames = application(), Window(Preferences(None)), [], set()
    window.resize(1600, 900)
    window.show()
    window.open(Request((str(path),), "timeline"))

    def look():
        space = window.workspace
        if space is None or "duration" not in space.charts.timeline.tracks:
            return
        view, curves = space.session.state.view, space.charts.timeline.tracks["duration"].lane.curves
        if not view.subject.live:
            app.exit()
        elif curves and view.axis == "step" and view.subject.process.steps < STEPS:
            # The start of the last point that the lane draws, which on a long run merges some steps.
            step = int(curves[0].points.x[-1])
            ended = view.subject.run.series(
                "steps", "duration", view.subject.index, between=(step, step)
            ).time[0]
            frames.add(view.subject.seconds)
            memory = psutil.Process().memory_info().rss / 2**20
            looks.append(
                Look(step, time.time() - ended, memory, time.thread_time(), time.process_time(), len(frames))
            )

    timer = QTimer(interval=50)
    timer.timeout.connect(look)
    timer.start()
    app.exec()
    window.close()
    return looks


def main():
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "run.h5"), write_script(folder, LOOP)
        with subprocess.Popen(
            [*MEMVIEWER, "run", script.name], cwd=folder, env=environment(), stderr=subprocess.DEVNULL
        ):
            wait_until(Path(folder, "run.h5.journal").exists)
            looks = follow(path)
    print("             steps  lag, median     95%   worst    memory  UI a frame  all threads")
    rows = []
    for part in range(PARTS):
        low, high = part * STEPS // PARTS, (part + 1) * STEPS // PARTS
        some = [look for look in looks if low <= look.step < high]
        lags, (first, *_, last) = np.percentile([look.lag for look in some], [50, 95, 100]), some
        ui, whole = ((last[n] - first[n]) * 1000 / (last.frames - first.frames) for n in (3, 4))
        rows.append((lags[1], last.memory, ui))
        print(
            f"{low:7,} to {high:7,} {lags[0]:9.2f} s {lags[1]:5.2f} s {lags[2]:5.2f} s "
            f"{last.memory:5.0f} MiB {ui:8.1f} ms {whole:9.1f} ms"
        )
    lag, memory, ui = np.array(rows).T
    print(
        f"last fifth against the second: memory {memory[-1] / memory[1]:.2f}x, UI time {ui[-1] / ui[1]:.2f}x"
    )
    return bool(lag.max() > 1 or memory[-1] > 1.2 * memory[1] or ui[-1] > 1.3 * ui[1])


if __name__ == "__main__":
    sys.exit(main())
