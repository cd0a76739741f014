"""How a viewer reaches the processes of a recording: through files in the spool, which is its owner's alone.

Nothing that is read from them is evaluated.
"""

from __future__ import annotations

import json
import os

from ..runtime.interruptions import ignoring
from ..system.descriptors import exists, read_file

LONGEST_LABEL = 200
_decode = json.JSONDecoder().decode

REQUESTS = "control-requests"
"""Labels of the deep samples that were asked for, one JSON string a line. Every process reads all."""
INVITATION = "control-invitation"
"""An injected recorder starts only if it can rename this to `TICKET`, so an attach can be called off."""
TICKET = "control-ticket"
"""It leaves once this is gone."""
ANSWER = "control-answer"
"""Appears when it has started, empty, or has failed to, with the reason."""


def request_sample(spool: str, label: str) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(os.path.join(spool, REQUESTS), flags, 0o600), "wb") as file:
        file.write(json.dumps(label[:LONGEST_LABEL]).encode() + b"\n")


class Requests:
    """Reads the requests for deep samples that arrive after its creation."""

    def __init__(self, spool: str) -> None:
        self._path = spool + os.sep + REQUESTS
        self._offset = len(read_file(self._path))

    def take(self) -> str | None:
        """The next label, if there is one."""
        text = read_file(self._path, 16 * LONGEST_LABEL, self._offset) if exists(self._path) else b""
        line, end, _ = text.partition(b"\n")
        self._offset += len(line + end)
        with ignoring(ValueError):
            return str(_decode(line.decode())) if line.startswith(b'"') else None
        return None
