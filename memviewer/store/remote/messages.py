"""What `serve` and its client say to each other: JSON objects, some followed by compressed rows."""

from __future__ import annotations

import json
import zlib
from typing import IO, Any

from recorder.journal.framing import FRAME, framed

VERSION = 1
GREETING = b"\x00memviewer serve\n"
"""Comes first. A login script may have printed something before it."""
LARGEST = 16 << 20
ROW_BYTES = 4 << 20
"""The most that one request may ask for."""

Message = dict[str, Any]


class Garbled(Exception):
    """The bytes that arrived are not a valid message."""


def send(stream: IO[bytes], message: Message, data: bytes = b"") -> None:
    body = json.dumps(message).encode() + b"\0" + (zlib.compress(data, 1) if data else b"")
    stream.write(framed(body))
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[Message, bytes]:
    """Raises EOFError when the stream ends, also within a message."""
    length, complement, checksum = FRAME.unpack(_exactly(stream, FRAME.size))
    if not 0 <= length == ~complement <= LARGEST or zlib.crc32(body := _exactly(stream, length)) != checksum:
        raise Garbled
    text, _, packed = body.partition(b"\0")
    unpacker = zlib.decompressobj()
    try:
        message, data = json.loads(text), unpacker.decompress(packed, LARGEST)
    except (ValueError, RecursionError, zlib.error):
        raise Garbled from None
    if not isinstance(message, dict) or (packed and not unpacker.eof):
        raise Garbled
    return message, data


def await_greeting(stream: IO[bytes]) -> None:
    seen = b""
    for _ in range(1 << 20):
        if (seen := seen[-len(GREETING) :] + _exactly(stream, 1)).endswith(GREETING):
            return
    raise Garbled


def _exactly(stream: IO[bytes], count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise EOFError
    return data
