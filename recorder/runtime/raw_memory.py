"""Read this process's memory by address, with no crash where there is none."""

from __future__ import annotations

import ctypes
import struct
from functools import cache
from typing import Any

from .unpatched import os

WORD = 8
_PAGE = 4096
_LONGEST_NAME = 200


class RawMemory:
    """The kernel copies the bytes through a pipe, and refuses a bad address. Close it after use."""

    def __init__(self) -> None:
        self._write, self._read = _system_call("write"), _system_call("read")
        self._buffer = bytearray(_PAGE)
        self._buffer_address = address_of(self._buffer)
        self._output, self._input = os.pipe()

    def close(self) -> None:
        os.close(self._output)
        os.close(self._input)

    def read(self, address: int, size: int) -> bytes:
        """Return up to a page of bytes. Those that cannot be read are zero."""
        first = min(size, _PAGE - address % _PAGE)
        parts = self._within_page(address, first), self._within_page(address + first, size - first)
        return b"".join(parts)

    def _within_page(self, address: int, size: int) -> bytes:
        if size == 0 or address < _PAGE or self._write(self._input, address, size) != size:
            return bytes(size)
        self._read(self._output, self._buffer_address, size)
        return bytes(self._buffer[:size])

    def word(self, address: int) -> int:
        return self.words(address, 1)[0]

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"{count}Q", self.read(address, count * WORD))

    def class_name(self, table: int) -> str:
        """Return the name of a C++ class, as the compiler encodes it, from its table of virtual functions."""
        name = self.word(self.word(table - WORD) + WORD)
        return self.read(name, _LONGEST_NAME).partition(b"\0")[0].decode("ascii", "replace")


@cache
def _system_call(name: str) -> Any:
    """Return one that keeps the GIL. It is made once, since ctypes leaves garbage each time."""
    function = ctypes.PyDLL(None)[name]
    function.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
    function.restype = ctypes.c_ssize_t
    return function


def address_of(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
