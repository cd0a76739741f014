"""Big made-up recordings, written through the real zoom levels and repack."""

import os
import tempfile

import numpy as np

from recorder.storage.live import LiveFile
from recorder.storage.repack import repack
from recorder.storage.rows import Batch, unknown_rows
from recorder.storage.zooming import Zoomer

BEGAN = 1_700_000_000.0
STEP_SECONDS = 0.01
_STRIDE = 200_000


class Synthetic:
    """Add rows to `batch` (`add` takes dicts, `extend` arrays), and `commit` now and then.

    Leaving the block writes the finished file, or with `finished=False` leaves it as a kill would.
    """

    def __init__(self, path, finished=True):
        self.path, self.finished = os.fspath(path), finished
        self.batch, self._zoomer = Batch(), Zoomer()
        self._file = LiveFile(self.path, os.urandom(8).hex(), f"node:{self.path}")

    def commit(self):
        self._file.commit(self._zoomer.extended(self.batch.take()))

    def add_process(self, process, **columns):
        row = {"time": BEGAN, "pid": 1000 + process, "role": "main", "start": "exec", **columns}
        self.batch.add("processes", [{"process": process, **row}])
        self.batch.add("step_sources", [{"process": process, "time": row["time"], "source": "optimizer"}])

    def add_steps(self, first, stop, processes=1, cuda=False, spike=None):
        """Steps of a noisy, slowly leaking loop. At step `spike`, memory is twice what it would be."""
        random = np.random.default_rng(first)
        step = np.repeat(np.arange(first, stop), processes)
        process = np.tile(np.arange(processes), stop - first)
        time = BEGAN + (step + random.random(len(step)) / 2) * STEP_SECONDS
        held = (1 << 30) + step * 512 + random.integers(0, 64, len(step)) * 4096
        held[step == spike] *= 2
        duration = STEP_SECONDS * (1 + random.random(len(step)) / 10)
        shared = {"process": process, "step": step, "time": time}
        sizes = {"rss": held * 2, "heap_bytes": held + (1 << 28), "tensor_bytes": held}
        self._extend("steps", **shared, **sizes, tensor_peak_bytes=held + (1 << 26), duration=duration)
        seldom = {name: values[step % 100 == 0] for name, values in {**shared, "rss": held * 2}.items()}
        self._extend("watch", **seldom, limit_bytes=1 << 36, available_bytes=(1 << 36) - seldom["rss"])
        if cuda:
            sizes = {"allocated_bytes": held, "reserved_bytes": (held >> 27) + 2 << 27}
            device = self.batch.text("cuda:0")
            self._extend("device_steps", **shared, **sizes, device=device, peak_bytes=held + (1 << 26))

    def _extend(self, table, **columns):
        rows = unknown_rows(table, len(columns["step"]))
        for name, values in columns.items():
            rows[name] = values
        self.batch.extend(table, rows)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.commit()
        if self.finished:
            with tempfile.TemporaryDirectory(dir=os.path.dirname(self.path) or ".") as folder:
                repack(self._file, os.path.join(folder, "finished.h5"), "")
                os.rename(os.path.join(folder, "finished.h5"), self.path)
        else:  # closing it would clear the mark that a kill leaves
            with open(self.path, "rb") as live, open(self.path + ".copy", "wb") as copy:
                copy.writelines(iter(lambda: live.read(1 << 24), b""))
            os.rename(self.path + ".copy", self.path)
        del self._file


def write_recording(path, steps, *, processes=1, cuda=False, spike=None, finished=True):
    """About 2 s per million rows."""
    with Synthetic(path, finished) as made:
        for process in range(processes):
            made.add_process(process, rank=process if processes > 1 else None)
        for first in range(1, steps + 1, _STRIDE):
            made.add_steps(first, min(first + _STRIDE, steps + 1), processes, cuda, spike)
            made.commit()
        ended = {"time": BEGAN + (steps + 1) * STEP_SECONDS, "how": "exit", "code": 0}
        made.batch.add("endings", [{"process": process, **ended} for process in range(processes * finished)])
    return path
