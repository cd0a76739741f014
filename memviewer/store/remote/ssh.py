"""One connection to `memviewer serve`."""

from __future__ import annotations

import os
import queue
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from memviewer.common.errors import MemviewerError
from memviewer.store.remote import messages
from memviewer.store.remote.messages import Message

_OPTIONS = ("ConnectTimeout=15", "ServerAliveInterval=5", "ClearAllForwardings=yes", "RemoteCommand=none")
# ssh hands these to a shell when the user has a ProxyCommand.
_DESTINATION = re.compile(r"(\w[\w.@+-]*@)?(\w[\w.+-]*|\[[\w:.%]+\])", re.ASCII)
_NOT_FOUND = 127


class Dropped(MemviewerError):
    """The connection failed. Another may succeed."""


def split_source(source: str) -> tuple[str, str] | None:
    """The host and path of `host:path`, read as scp reads it."""
    match = re.fullmatch(r"([^/:\[]*\[[^/\]]*\]|[^/:]+):(.*)", source, re.DOTALL)
    if not match or os.path.splitdrive(source)[0]:
        return None
    if not _DESTINATION.fullmatch(match[1]):
        raise MemviewerError(f"there is no file {source}, and {match[1]!r} is not the name of a host")
    return match[1], match[2] or "."


class Connection:
    """For one thread at a time, but any may close it."""

    def __init__(self, host: str, remote_command: str | None) -> None:
        self._host = host
        options = [word for option in _OPTIONS for word in ("-o", option)]
        # Paths travel in messages, so the remote shell sees only the user's own command.
        program = f"{remote_command or 'memviewer'} serve"
        command = ["ssh", "-T", *options, "--", re.sub(r"[\[\]]", "", host), program]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            pipe = subprocess.PIPE
            self._ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors)
        except OSError as error:
            self._errors.close()
            raise MemviewerError(f"cannot run ssh to reach {host}: {error.strerror}") from None
        self._arrived: queue.Queue[tuple[Message, bytes] | Exception] = queue.Queue()
        self._wanted = threading.Semaphore()
        self._closed = False
        threading.Thread(target=self._listen, name="memviewer ssh", daemon=True).start()

    def _listen(self) -> None:
        assert self._ssh.stdout
        with self._ssh.stdout as stream:
            try:
                messages.await_greeting(stream)
                while self._wanted.acquire() and not self._closed:
                    self._arrived.put(messages.receive(stream))
            except (EOFError, OSError, messages.Garbled) as error:
                self._arrived.put(error)

    def ask(self, request: Message, seconds: float, waiting: Callable[[], None]) -> tuple[Message, bytes]:
        assert self._ssh.stdin
        with suppress(OSError, ValueError):  # the listener finds out why
            messages.send(self._ssh.stdin, request)
        self._wanted.release()
        return self.answer(seconds, waiting)

    def answer(self, seconds: float, waiting: Callable[[], None]) -> tuple[Message, bytes]:
        """The next message. `waiting` is called meanwhile, and may raise."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._closed:
            try:
                arrived = self._arrived.get(timeout=0.1)
            except queue.Empty:
                waiting()
                continue
            if isinstance(arrived, Exception):
                raise Dropped(self._reason(arrived))
            return arrived
        raise Dropped(f"{self._host} does not answer")

    def _reason(self, error: Exception) -> str:
        if isinstance(error, messages.Garbled):
            return f"{self._host} sent something other than memviewer's messages"
        with suppress(subprocess.TimeoutExpired):
            if self._ssh.wait(2) == _NOT_FOUND:
                example = "--remote-command '~/miniconda3/envs/NAME/bin/memviewer'"
                return f"memviewer was not found on {self._host}; say where it is, as in {example}"
        said = []
        with suppress(ValueError):
            self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - 1000, 0))
            said = self._errors.read().decode(errors="replace").strip().splitlines()
        return f"cannot reach memviewer on {self._host}: {said[-1] if said else 'the connection was closed'}"

    def close(self) -> None:
        assert self._ssh.stdin
        self._closed = True
        self._wanted.release()
        self._ssh.terminate()
        with suppress(OSError):
            self._ssh.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(2)
        self._errors.close()
