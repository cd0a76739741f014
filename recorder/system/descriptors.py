"""Read and write files inside a program that may close any descriptor, and reuse its number.

On Linux the calls keep the GIL, so that the program gets no turn between an `open` or a check and the call
that relies on it. None of them is one that the program can replace.
"""

from __future__ import annotations

import ctypes
import errno
import sys
from collections.abc import Callable
from typing import Any

from ..runtime.interruptions import ignoring
from ..runtime.unpatched import os, time

_PRIVATE = getattr(os, "O_CLOEXEC", 0) | getattr(os, "O_BINARY", 0)
_CHUNK = 1 << 14
_HIGH = 700
"""A kept descriptor gets at least this number, so that the program's own get their usual ones."""

_Call = Callable[..., int]
"""As in C: -1 on failure, with the reason in `ctypes.get_errno`."""

if sys.platform == "linux":
    _libc = ctypes.PyDLL(None, use_errno=True)
    _F_DUPFD_CLOEXEC = 1030

    def _function(name: str, result: Any, *arguments: Any) -> _Call:
        function = _libc[name]
        function.restype, function.argtypes = result, arguments
        return function

    _int, _long, _bytes = ctypes.c_int, ctypes.c_long, ctypes.c_char_p
    _open = _function("open", _int, _bytes, _int, _int)
    _close = _function("close", _int, _int)
    _access = _function("access", _int, _bytes, _int)
    _seek = _function("lseek", _long, _int, _long, _int)
    _read = _function("read", _long, _int, _bytes, _long)
    _write_at = _function("pwrite", _long, _int, _bytes, _long, _long)
    _control = _function("fcntl", _int, _int, _int, _int)

    def _moved_high(descriptor: int) -> int:
        if (high := _control(descriptor, _F_DUPFD_CLOEXEC, _HIGH)) < 0:
            return descriptor
        _close(descriptor)
        return high

else:

    def _like_c(function: Callable[..., int | None]) -> _Call:
        def call(*arguments: Any) -> int:
            with ignoring(OSError):
                try:
                    return function(*arguments) or 0
                except OSError as error:
                    ctypes.set_errno(error.errno or 0)
                    raise
            return -1

        return call

    @_like_c
    def _read(descriptor: int, buffer: Any, size: int) -> int:
        buffer.raw = data = os.read(descriptor, size)
        return len(data)

    @_like_c
    def _write_at(descriptor: int, data: bytes, size: int, offset: int) -> int:
        mark = os.lseek(descriptor, 0, os.SEEK_CUR)
        try:
            os.lseek(descriptor, offset, 0)
            return os.write(descriptor, data)
        finally:
            os.lseek(descriptor, mark, 0)

    _open, _close, _seek = _like_c(os.open), _like_c(os.close), _like_c(os.lseek)
    _access = _like_c(lambda path, mode: os.access(path, mode) - 1)

    def _moved_high(descriptor: int) -> int:
        return descriptor


_Buffer = ctypes.c_char * _CHUNK
_ENCODING = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


def exists(path: str) -> bool:
    return _access(path.encode(*_ENCODING), 0) == 0


def read_file(path: str, most: int = sys.maxsize, offset: int = 0) -> bytes:
    """Up to `most` bytes, or none if the file cannot be read."""
    opened: list[int] = []
    try:
        # Stored from C, so that no exception can land between the call and the assignment.
        opened.extend(map(_open, (path.encode(*_ENCODING),), (_PRIVATE,), (0,)))
        if opened[0] < 0 or (offset and _seek(opened[0], offset, 0) < 0):
            return b""
        buffer, data = _Buffer(), bytearray()
        while len(data) < most and (size := _read(opened[0], buffer, min(_CHUNK, most - len(data)))) > 0:
            data += memoryview(buffer)[:size]
        return bytes(data)
    finally:
        if opened and opened[0] >= 0:
            _close(opened[0])


def _write_if_marked(descriptor: int, mark: int, data: bytes, offset: int) -> int:
    """The bytes written, or the negated number of the error."""
    if _seek(descriptor, 0, 1) != mark:
        return -errno.EBADF
    written = _write_at(descriptor, data, len(data), offset)
    return written if written >= 0 else -ctypes.get_errno()


try:
    from ..native import _hook

    _write: Callable[[int, int, bytes, int], int] = _hook.write_if_marked
except ImportError:
    _write = _write_if_marked


class KeptFile:
    """A new file that stays open for appending. Raises OSError if it cannot be made.

    Writes name their offset. That leaves the descriptor's position free to hold a mark, by which one cheap
    call tells our file from another that has got its number.
    """

    def __init__(self, path: str) -> None:
        self.size = 0
        """Where the next write goes. The caller moves it on, so a write that is repeated does no harm."""
        self.mark = (1 << 30) + time.time_ns() % (1 << 29) * 2 + 1
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | _PRIVATE
        if (descriptor := _open(path.encode(*_ENCODING), flags, 0o600)) < 0:
            raise _failure(ctypes.get_errno())
        self.descriptor = _moved_high(descriptor)
        if _seek(self.descriptor, self.mark, 0) < 0:
            failure = _failure(ctypes.get_errno())
            _close(self.descriptor)
            raise failure

    def write(self, data: bytes) -> None:
        """Raises OSError, with EBADF if the program has closed the descriptor."""
        if (written := _write(self.descriptor, self.mark, data, self.size)) < len(data):
            raise _failure(-written if written < 0 else errno.ENOSPC)

    def read(self) -> bytes:
        """Return all that was written, even if the file has been removed. Raises OSError as `write` does."""
        if _seek(self.descriptor, 0, 1) != self.mark:
            raise _failure(errno.EBADF)
        return os.pread(self.descriptor, self.size, 0)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if _seek(descriptor, 0, 1) == self.mark:
            _close(descriptor)


def _failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))
