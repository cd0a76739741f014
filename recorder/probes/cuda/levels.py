"""Allocated and reserved bytes as the native hook hears of them, which costs nothing to read.

The allocator reports its totals with each block. It does not report giving segments back to the driver, so
emptying the cache stops the fast path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime.patches import Patch, remove_all, uncompiled


class Levels:
    def __init__(self, hook: Any, bindings: Any) -> None:
        """`bindings` is `torch._C`."""
        self._hook = hook
        self._patches = [
            Patch(bindings, name, self._emptying(getattr(bindings, name)))
            for name in ("_cuda_emptyCache", "_accelerator_emptyCache")
            if hasattr(bindings, name)
        ]

    def _emptying(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        def empty(*args: Any) -> Any:
            try:
                return original(*args)
            except BaseException as error:
                # The program's traceback must read as it does without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                self._hook.stop_fast_path()

        return empty

    def take(self, device: int, *, restart: bool) -> tuple[int, ...]:
        """Allocated and reserved bytes, and their peaks since the last restart."""
        return tuple(self._hook.take_gpu_levels(device, restart))

    def close(self) -> None:
        remove_all(self._patches)
