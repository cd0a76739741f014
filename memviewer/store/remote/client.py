"""Tables that are read from `memviewer serve` as they are needed, across dropped connections."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from memviewer.common.errors import MemviewerError
from memviewer.store.core.cache import BlockCache
from memviewer.store.core.run import Run
from memviewer.store.core.tables import Progress, Rows
from memviewer.store.remote import messages
from memviewer.store.remote.messages import Message
from memviewer.store.remote.ssh import Connection, Dropped
from recorder.format import CODES, STORED
from recorder.storage.rows import conformed, joined

_PATIENCE_SECONDS = 60.0
_RETRY_SECONDS = (1.0, 30.0)
_MOST_COLUMNS = 1000
_FORMATS = {np.dtype("<" + code).str for code in CODES.values()}


def open_remote(host: str, path: str, progress: Progress, remote_command: str | None) -> list[Run]:
    link, runs = RemoteSource(host, path, remote_command), []
    try:
        with link.checked():
            for about in link.connect(math.inf, lambda: progress(None, f"Connecting to {host}")):
                if about["kind"] not in ("recording", "snapshot"):
                    raise ValueError
                tables = RemoteTables(link, about["identity"])
                run = Run(tables, f"{host}:{about['name']}", about["kind"])
                run.identity, run.warnings = str(about["identity"]), tables.warnings
                runs.append(run)
    except BaseException:
        link.close()
        raise
    return runs


class RemoteSource:
    """A source on another machine, shared by the runs in it. Any thread may call."""

    def __init__(self, host: str, path: str, remote_command: str | None) -> None:
        self.host, self._path, self._remote_command = host, path, remote_command
        self.users = 0
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """The columns as the other side has them."""
        self._connection: Connection | None = None
        self._identities: list[str] = []
        self._lock = threading.RLock()
        self._failure, self._retry_at, self._pause = "", 0.0, 0.0

    @contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise MemviewerError(f"{self.host} sent an answer that makes no sense") from None

    def connect(self, seconds: float, waiting: Callable[[], None]) -> list[Message]:
        connection = self._connection = Connection(self.host, self._remote_command)
        hello, _ = connection.answer(seconds, waiting)
        if hello.get("version") != messages.VERSION:
            raise MemviewerError(
                f"memviewer on {self.host} is too different from this one: upgrade the older"
            )
        for name, columns in hello["columns"].items():
            if (
                name in STORED
                and 0 < len(columns) <= _MOST_COLUMNS
                and {kind for _, kind in columns} <= _FORMATS
            ):
                self.dtypes[name] = np.dtype([(column, kind) for column, kind in columns])
        found: list[Message] = self._accepted(connection.ask({"open": self._path}, seconds, waiting))[0][
            "runs"
        ]
        self._identities = [found[0]["identity"], *(about["identity"] for about in found[1:])]
        return found

    def ask(self, identity: str, **request: Any) -> tuple[Message, bytes]:
        """Send a request. If the connection is down, reconnect first, unless that was just tried."""
        with self._lock, self.checked():
            while self._connection or time.monotonic() >= self._retry_at:
                is_new = self._connection is None
                try:
                    if is_new:
                        self.connect(_PATIENCE_SECONDS, lambda: None)
                    if identity not in self._identities or not self._connection:
                        raise MemviewerError(
                            f"{self.host}:{self._path} has been replaced by another recording"
                        )
                    request["run"] = self._identities.index(identity)
                    answer = self._connection.ask(request, _PATIENCE_SECONDS, lambda: None)
                except BaseException as error:
                    self._disconnect()  # an answer may still be on its way
                    if not isinstance(error, Dropped):
                        raise
                    self._failure = str(error)
                    if is_new:
                        self._pause = min(max(2 * self._pause, _RETRY_SECONDS[0]), _RETRY_SECONDS[1])
                        self._retry_at = max(self._retry_at, time.monotonic() + self._pause)
                else:
                    self._pause = 0.0
                    return self._accepted(answer)
            raise Dropped(self._failure)

    def _accepted(self, answer: tuple[Message, bytes]) -> tuple[Message, bytes]:
        if "error" in answer[0]:
            raise MemviewerError(f"on {self.host}: {answer[0]['error']}")
        return answer

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def close(self) -> None:
        self._failure, self._retry_at = f"the connection to {self.host} is closed", math.inf
        self._disconnect()


class _Uncached:
    def __init__(self, link: RemoteSource, identity: str) -> None:
        self._link, self._identity = link, identity
        self.lengths: dict[str, int] = {}

    def length(self, name: str) -> int:
        return self.lengths.get(name, 0)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        start, stop, _ = slice(start, stop).indices(self.length(name))
        parts = []
        with self._link.checked():
            while start < stop:
                theirs = self._link.dtypes[name]
                end = min(stop, start + messages.ROW_BYTES // theirs.itemsize)
                _, data = self._link.ask(self._identity, read=[name, start, end])
                parts.append(conformed(name, np.frombuffer(data, theirs).reshape(end - start)))
                start = end
        return joined(name, parts)


class RemoteTables:
    """While the connection is down `refresh` finds nothing new, and rows that are not cached raise."""

    def __init__(self, link: RemoteSource, identity: str) -> None:
        self._link, self._identity = link, identity
        self._rows, self._cache = _Uncached(link, identity), BlockCache()
        self.warnings: list[str] = []
        self.live, self._closed = True, False
        self._update()
        link.users += 1

    def length(self, name: str) -> int:
        return self._rows.length(name)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Rows:
        return self._cache.read(self._rows, name, start, stop)

    def refresh(self) -> bool:
        if not self.live:
            return False
        before = self._rows.lengths, list(self.warnings)
        try:
            self._update()
        except Dropped as error:
            self.warnings[:] = [f"The connection is down, and will be tried again: {error}"]
        except MemviewerError as error:
            self.warnings[:], self.live = [f"It cannot be followed any further: {error}"], False
        return before != (self._rows.lengths, self.warnings) or not self.live

    def _update(self) -> None:
        state, _ = self._link.ask(self._identity)
        with self._link.checked():
            lengths = {name: min(int(length), 1 << 62) for name, length in state["lengths"].items()}
            self._rows.lengths = {name: max(lengths.get(name, 0), self.length(name)) for name in STORED}
            self.warnings[:], self.live = map(str, state["warnings"]), bool(state["live"])

    def close(self) -> None:
        if not self._closed:
            self.live, self._closed = False, True
            self._link.users -= 1
            if not self._link.users:
                self._link.close()
