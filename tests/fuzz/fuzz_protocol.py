"""Fuzz both ends of the protocol behind `host:path`, in this process and with no connection. Needs atheris.

    python -m tests.fuzz.fuzz_protocol -max_total_time=60

The options are libFuzzer's. A failing input is saved as `crash-*`; pass that file to run it again.
"""

import io
import json
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from unittest import mock

BREAK = b"\n--\n"
"""Between the messages of an input. Each gets a valid frame, and what follows its zero byte is compressed."""


def wire(data):
    from recorder.journal.framing import framed

    *bodies, raw = data.split(BREAK)
    parts = (body.partition(b"\0") for body in bodies)
    frames = (framed(text + zero + (rows and zlib.compress(rows))) for text, zero, rows in parts)
    return io.BytesIO(b"".join(frames) + raw)


def small_run(path=None, progress=None):
    """In place of the server's files, so that no path that the fuzzer makes up is opened."""
    from memviewer.store.core.memory import MemoryTables
    from memviewer.store.core.run import Run

    tables = MemoryTables()
    tables.add("steps", [{"step": 1}, {"step": 2}])
    return [Run(tables, "run.h5")]


def check_server(data):
    from memviewer.common.errors import MemviewerError
    from memviewer.store.remote import server

    with mock.patch.object(server, "open_files", small_run), suppress(MemviewerError):
        server.serve(wire(data), io.BytesIO())


def check_client(data):
    """Any answers give rows or one line for the user."""
    from memviewer.common.errors import MemviewerError
    from memviewer.store.remote import client, messages, ssh

    answers = wire(data)

    class Scripted:
        def __init__(self, *arguments):
            pass

        def answer(self, *arguments):
            try:
                return messages.receive(answers)
            except (EOFError, messages.Garbled):
                raise ssh.Dropped("closed") from None

        ask, close = answer, __init__

    with mock.patch.object(client, "Connection", Scripted), suppress(MemviewerError):
        for run in client.open_remote("box", "run.h5", lambda fraction, text: None, None):
            with run:
                assert run.kind in ("recording", "snapshot")
                assert run.tables.length("steps") >= len(run.tables.read("steps", 0, 2))
                run.refresh()
                run.text(1)


def check(data):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_server(data)
        check_client(data)


def conversation(*messages):
    """Each is a dictionary, or one and its rows."""
    pairs = (message if isinstance(message, tuple) else (message, b"") for message in messages)
    return b"".join(json.dumps(message).encode() + b"\0" + rows + BREAK for message, rows in pairs)


COLUMNS = {
    "steps": [["step", "<i8"], ["time", "<f8"]],
    "texts": [["end", "<i8"]],
    "text_bytes": [["byte", "|u1"]],
}
HELLO = {"version": 1, "columns": COLUMNS}
OPENED = {"runs": [{"name": "run.h5", "kind": "recording", "identity": "x"}]}
STATE = {"live": True, "lengths": {"steps": 1, "texts": 2, "text_bytes": 1}, "warnings": ["late"]}
SEEDS = [
    conversation({"open": "run.h5"}, {"run": 0}, {"run": 0, "read": ["steps", 0, 2]}),
    conversation(HELLO, OPENED, STATE, ({}, bytes(16)), STATE, ({}, bytes(8) + b"\1" + bytes(7)), ({}, b"a")),
    conversation(HELLO, {"error": "no such file"}),
]


def main():
    import atheris

    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    with atheris.instrument_imports(include=["memviewer"], enable_loader_override=False):
        import memviewer.store.remote.client
        import memviewer.store.remote.server  # noqa: F401
    from tests.fuzz.fuzz_journal import fuzz

    fuzz(check, SEEDS)


if __name__ == "__main__":
    main()
