"""Lines for CPU tensors from a dispatch mode, where the native hook is missing.

Only on request: a mode slows small operations several times over, and makes autograd pick other formulas
for a few gradients, such as that of `prod`.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from ..format import Stack
from ..runtime.frames import stack_of
from ..runtime.interruptions import reraise_if_interruption
from ..runtime.isolation import callers
from ..runtime.patches import Patch, remove_all
from ..runtime.unpatched import get_ident, interpreter
from .allocations import Allocations
from .base import Host, Origin, Probe

_WINDOW = 60
"""Steps under the mode: the first ones, and those after growth is seen."""
_FEWEST_PRUNED, _MOST_KNOWN, _MOST_STACKS = 1024, 100_000, 4096


class DispatchLines(Probe):
    name = "dispatch lines"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._torch: Any = sys.modules["torch"]
        self._mode: Any = None
        self._thread = get_ident()
        self._until = host.step + _WINDOW
        self._known: dict[int, tuple[Any, Origin]] = {}
        self._stacks: dict[Stack, Stack] = {}
        self._makes: dict[Any, bool] = {}
        self._prune_at = _FEWEST_PRUNED
        self._failure: Exception | None = None
        self._patches: list[Patch] = []
        allocations = host.find(Allocations)
        if host.options.dispatch_lines and not (allocations and allocations.hook):
            from torch.multiprocessing.reductions import StorageWeakRef

            self._weak: Any = StorageWeakRef
            self._mode = _mode_for(self)
            self._switch(on=True)
            if not hasattr(type(self._mode).__base__, "ignore_compile_internals"):
                self._leave_before_compiling()

    def _leave_before_compiling(self) -> None:
        """An older torch runs compiled functions eagerly under any mode."""
        original = self._torch.compile

        @functools.wraps(original)
        def compile(*args: Any, **kwargs: Any) -> Any:
            if self._mode:
                self._switch(on=False)
                self._mode = None
                self.host.gap(self.name, "this torch cannot compile under a dispatch mode, so lines end here")
            return original(*args, **kwargs)

        self._patches.append(Patch(self._torch, "compile", compile))

    def is_idle(self) -> bool:
        return not self._mode

    def on_step(self, now: float) -> None:
        if self._failure:
            raise self._failure
        if self._mode and get_ident() == self._thread:
            self._switch(on=self.host.step < self._until)

    def on_growth(self, device: str) -> None:
        if device == "cpu" and self.host.step >= 2 * self._until:
            self._until = self.host.step + _WINDOW

    def on_restart(self) -> None:
        self._until = _WINDOW
        self._known = {at: (weak, Origin(was.stack, 0)) for at, (weak, was) in list(self._known.items())}

    def _switch(self, on: bool) -> None:
        """Modes nest, each thread's by themselves, so ours comes and goes only while the program has none."""
        native = self._torch._C
        modes = [native._get_dispatch_stack_at(at) for at in range(native._len_torch_dispatch_stack())]
        if on and not modes:
            self._mode.__enter__()
        elif not on and modes == [self._mode]:
            self._mode.__exit__(None, None, None)

    def note(self, operation: Any, result: Any) -> None:
        """Called for every operation, from inside the program's code."""
        try:
            if (makes := self._makes.get(operation)) is None:
                makes = self._makes[operation] = _makes_storages(operation)
            if makes and self._mode:
                for tensor in result if isinstance(result, tuple | list) else (result,):
                    if (
                        type(tensor) is self._torch.Tensor
                        and tensor.is_cpu
                        and self._torch._C._has_storage(tensor)
                    ):
                        self._remember(tensor.untyped_storage())
        except Exception as error:
            reraise_if_interruption(error)
            self._failure = error

    def _remember(self, storage: Any) -> None:
        if len(self._known) >= self._prune_at:
            live = [item for item in list(self._known.items()) if not item[1][0].expired()]
            self._known = dict(live[-_MOST_KNOWN:])
            self._prune_at = max(2 * len(self._known), _FEWEST_PRUNED)
        if len(self._stacks) > _MOST_STACKS:
            self._stacks.clear()
        if (address := storage.data_ptr()) and self.origin("cpu", address) is None:
            stack = stack_of(callers(interpreter._getframe()))
            origin = Origin(self._stacks.setdefault(stack, stack), self.host.step)
            self._known[address] = self._weak(storage), origin

    def origin(self, device: str, address: int) -> Origin | None:
        known = self._known.get(address) if device == "cpu" else None
        return known[1] if known and not known[0].expired() else None

    def forget(self) -> None:
        self.close()

    def close(self) -> None:
        # Where it cannot be taken off, it stays and only passes operations on.
        if self._mode:
            self._switch(on=False)
        self._mode = None
        self._known.clear()
        remove_all(self._patches)


def _makes_storages(operation: Any) -> bool:
    """False for views and operations in place."""
    if (schema := getattr(operation, "_schema", None)) is None or schema.name == "aten::_lazy_clone":
        return False  # Asking a lazy clone for its address would copy it.
    return schema.name == "aten::lift_fresh" or all(each.alias_info is None for each in schema.returns)


def _mode_for(probe: DispatchLines) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Lines(TorchDispatchMode):  # type: ignore[no-untyped-call]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Or else compiled functions run eagerly from here on.

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            probe.note(func, result)
            return result

    return Lines()  # type: ignore[no-untyped-call]
