"""Copies of real recordings with other endings or with gaps."""

from memviewer.store import open_run
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run
from recorder.format import STORED, storage

FULL_DISK = {"process": 0, "step": 40, "probe": "journal", "reason": "No space left on device"}
DEATHS = {
    "error": {"process": 0, "how": "oom", "detail": "MemoryError"},
    "kernel": {"process": 0, "how": "killed", "signal": 9, "detail": "by the kernel, for want of memory"},
}


def edited(path, **rows):
    """`rows` are added to their tables. Those of `endings` replace the recorded ones."""
    tables = MemoryTables()
    with open_run(path) as real:
        texts = [tables.text(real.text(number)) for number in range(real.tables.length("texts"))]
        assert texts == list(range(len(texts)))
        tables.settle()
        tables.extend("stacks", real.tables.read("stacks", 1))
        for name in STORED.keys() - {table.name for table in storage.TABLES} - (rows.keys() & {"endings"}):
            tables.extend(name, real.tables.read(name))
    for name, added in rows.items():
        tables.add(name, added)
    return Run(tables, "run.h5")
