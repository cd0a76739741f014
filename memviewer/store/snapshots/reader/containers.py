"""Tell a snapshot's container by its content, and load it without running any code."""

from __future__ import annotations

import base64
import gzip
import io
import json
import pickle
import re
import zlib
from collections.abc import Callable
from typing import IO, Any, NoReturn

from . import Refusal

LARGEST = 8 << 30
"""Bytes, after decompression."""
LARGEST_RATIO = 500
"""Of gzip, beyond the first `_FREE_BYTES`. Real snapshots reach about 25 as pickles and 50 as JSON."""
_FREE_BYTES = 32 << 20
_BUFFER = 1 << 20
_OLD_PICKLE = (b"(d", b"(l", b"}q", b"]q")
FOREIGN = "is neither a recording nor a PyTorch CUDA memory snapshot"


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Refusal(f"is a pickle that refers to code ({module:.60}.{name:.60}), which no snapshot does")


class _Metered(io.RawIOBase):
    """Enforces the limits on size, and tells `report` how many bytes were read."""

    def __init__(self, source: Any, file: IO[bytes], report: Callable[[int], None]) -> None:
        self._source, self._file, self._report = source, file, report
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._source.readinto(memoryview(buffer)[:_BUFFER])
        self._count += count
        if self._count > LARGEST:
            raise Refusal(f"holds more than the limit of {LARGEST >> 30} GiB")
        if self._count > _FREE_BYTES + LARGEST_RATIO * self._file.tell():
            raise Refusal(f"unpacks to more than the limit of {LARGEST_RATIO} times its size")
        self._report(self._count)
        return count


def load(file: IO[bytes], report: Callable[[int], None]) -> Any:
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = io.BufferedReader(_Metered(gzip.open(file) if zipped else file, file, report), _BUFFER)  # noqa: SIM115
    try:
        head = stream.peek(4096)[:4096]
        if not head:
            raise Refusal("is empty")
        if head[0] == 0x80 or head.startswith(_OLD_PICKLE):
            content = _DataOnly(stream).load()
            while zipped and stream.read(_BUFFER):  # gzip compares its checksum at the end
                pass
            return content
        encoding = json.detect_encoding(head)
        first = head.decode(encoding, "ignore").lstrip()[:1]
        if first in ("{", "["):
            return json.loads(stream.read())
        if first == "<":
            return _from_html(stream.read().decode(encoding, "replace"))
    except RecursionError:
        raise Refusal("is nested more deeply than any snapshot (the limit is about 1,000 levels)") from None
    except EOFError:
        raise Refusal("is cut short") from None
    except (pickle.UnpicklingError, ValueError, zlib.error, gzip.BadGzipFile) as error:
        raise Refusal(f"is cut short or damaged: {error!s:.100}") from None
    raise Refusal(FOREIGN)


def _from_html(page: str) -> Any:
    found = re.search(r"""["']base64["']\s*:\s*["']([^"']*)""", page)
    if not found:
        raise Refusal("is a web page with no memory_viz snapshot in it")
    return _DataOnly(io.BytesIO(base64.b64decode(found[1]))).load()
