"""The numbers by which torch's C++ knows dtypes and types of device."""

from __future__ import annotations

import sys
from contextlib import closing
from functools import cache
from typing import NamedTuple

from ...runtime.interruptions import ignoring
from ...runtime.raw_memory import RawMemory
from .torch_layout import number_of

_DEVICE_TYPES = ("cpu", "cuda", "hip", "xla", "xpu", "mps", "meta", "hpu", "mtia")


class TorchNumbers(NamedTuple):
    item_sizes: bytes
    """By the number of a dtype."""
    dtypes: dict[int, str]
    device_types: dict[int, str]

    def device_name(self, number: int, index: int) -> str:
        kind = self.device_types.get(number) or sys.modules["torch"]._C._get_privateuse1_backend_name()
        return f"{kind}:{index}" if index >= 0 else kind


@cache
def torch_numbers() -> TorchNumbers:
    torch = sys.modules["torch"]
    item_sizes, dtypes, device_types = bytearray(256), {}, {}
    with closing(RawMemory()) as memory:
        for dtype in [value for value in vars(torch).values() if type(value) is torch.dtype]:
            number = number_of(memory, dtype)
            item_sizes[number] = dtype.itemsize
            dtypes[number] = str(dtype).removeprefix("torch.")
        for name in _DEVICE_TYPES:
            with ignoring(RuntimeError):  # This version does not have it.
                device_types[number_of(memory, torch.device(name))] = name
    return TorchNumbers(bytes(item_sizes), dtypes, device_types)
