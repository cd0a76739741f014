"""A real kernel, driven as a notebook drives it."""

import re
import sys
import textwrap

import pytest

from memviewer.store import open_run
from tests.support.cli import PATIENCE, environment, report

pytestmark = pytest.mark.full
MIB = 2**20


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("notebook")
    manager = KernelManager(
        transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json")
    )
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=environment(IPYTHONDIR=folder / "ipython"))
    client = manager.client()
    client.start_channels()

    def cell(text, status="ok"):
        """What the cell displays, by media type."""
        shown = {}
        reply = client.execute_interactive(
            textwrap.dedent(text),
            timeout=PATIENCE,
            output_hook=lambda message: shown.update(message["content"].get("data", {})),
        )
        assert reply["content"]["status"] == status, reply["content"]
        return shown

    try:
        client.wait_for_ready(PATIENCE)
        cell("import torch, memviewer\nfrom recorder import Recorder")
        yield folder, cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_recording_spans_cells_and_displays_as_its_report(notebook):
    folder, cell = notebook
    cell("rec = Recorder('cells.h5').start()\nhistory = []")
    for _ in range(2):
        cell("for _step in range(40):\n    history.append(torch.ones(100_000))\n    rec.step()")
    assert "still running" in cell("memviewer.load('cells.h5')")["text/plain"]
    cell("rec.stop()")
    shown = cell("memviewer.load('cells.h5')")
    assert "global history[*]" in shown["text/plain"] and "<svg" in shown["text/html"]
    document = report(folder / "cells.h5")
    assert (document["steps"], document["ended"]) == (80, "exit")
    assert document["findings"][0]["sites"][0]["source"].strip() == "history.append(torch.ones(100_000))"


def test_what_the_kernel_keeps_behind_the_users_back_is_named(notebook):
    folder, cell = notebook
    cell("rec = Recorder('kept.h5').start()")
    cell(f"torch.ones({3 * MIB // 4})")
    for _ in range(4):
        cell("1 + 1")
    cell(f"def forward():\n    hidden = torch.ones({7 * MIB // 4})\n    raise ValueError\nforward()", "error")
    cell(f"torch.ones({5 * MIB // 4})")
    cell("rec.snapshot('now')\nrec.stop()")
    with open_run(folder / "kept.h5") as run:
        (sample,) = (row["sample"] for row in run.table("samples", 0) if run.text(row["label"]) == "now")
        holders = {row["holder"]: row for row in run.sample_rows("holders", 0, sample)}
        paths = {
            int(row["bytes"]) // MIB: " ".join(run.text(holders[row["holder"]][c]) for c in ("path", "also"))
            for row in run.sample_rows("storages", 0, sample)
            if row["holder"] in holders
        }
    assert "Out[" in paths[3]
    assert "Out[" in paths[5] or "_" in paths[5].split()
    assert "sys.last_traceback" in paths[7] and "hidden" in paths[7]


def test_results_and_errors_of_earlier_cells_are_named_with_a_fix_that_frees_them(notebook):
    folder, cell = notebook
    for digit in "123":
        cell(digit)  # The shell keeps its last three results, which other tests made.
    cell("%reset -f out\nrec = Recorder('dead.h5').start()")
    cell(f"torch.ones({10 * MIB})")
    number = int(cell("len(In) - 2")["text/plain"])
    cell(f"def forward():\n    hidden = torch.ones({5 * MIB})\n    raise ValueError\nforward()", "error")
    cell("rec.snapshot()\nrec.stop()")
    (warning,) = (f for f in report(folder / "dead.h5")["findings"] if "notebook" in f["summary"])
    # The frames of the traceback also lead to the shell's own objects.
    assert re.search(rf"Out\[{number}\] 40.0 MiB, sys.last_traceback 2[01]\.", warning["summary"])
    commands = warning["fix"].split("`")
    cell(f"{commands[1]}\n{commands[5]}")
    cell("rec = Recorder('freed.h5').start()\nrec.snapshot()\nrec.stop()")
    assert [f for f in report(folder / "freed.h5")["findings"] if "notebook" in f["summary"]] == []
