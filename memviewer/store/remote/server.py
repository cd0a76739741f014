"""Answer a client's requests for rows. It only reads, and only recordings and snapshots."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import IO

from memviewer.common.errors import MemviewerError
from memviewer.store.core.run import Run
from memviewer.store.local.files import open_files
from memviewer.store.remote import messages
from memviewer.store.remote.messages import Message
from recorder.format import STORED
from recorder.storage.rows import dtype


def serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """Answer requests until their stream ends."""
    answers.write(messages.GREETING)
    messages.send(answers, {"version": messages.VERSION, "columns": {n: dtype(n).descr for n in STORED}})
    with ExitStack() as opened:
        runs: list[Run] = []
        while True:
            try:
                request, _ = messages.receive(requests)
                if "open" in request:
                    opened.close()
                    found = open_files(os.path.expanduser(request["open"]), lambda fraction, text: None)
                    runs = [opened.enter_context(run) for run in found]
                messages.send(answers, *_answer(request, runs))
            except EOFError:
                return
            except MemviewerError as error:
                messages.send(answers, {"error": str(error)})
            except (messages.Garbled, LookupError, TypeError, ValueError, OverflowError):
                raise MemviewerError(
                    "`serve` is for `memviewer open host:path`, and got something else"
                ) from None


def _answer(request: Message, runs: list[Run]) -> tuple[Message, bytes]:
    if "open" in request:
        return {"runs": [{"name": run.name, "kind": run.kind, "identity": run.identity} for run in runs]}, b""
    run = runs[request["run"]]
    if "read" in request:
        name, start, stop = request["read"]
        if not 0 <= start <= stop <= start + messages.ROW_BYTES // dtype(name).itemsize:
            raise ValueError
        return {}, run.tables.read(name, start, stop).tobytes()
    run.refresh()
    lengths = {name: length for name in STORED if (length := run.tables.length(name))}
    return {"live": run.live, "lengths": lengths, "warnings": run.warnings}, b""
