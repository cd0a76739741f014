"""Steps in a loop that replays CUDA graphs.

A capture does no work, so its optimizer steps, backwards and model calls do not count then. They count at
each replay instead, by the same rules as in a loop without graphs.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..runtime.isolation import callers
from ..runtime.patches import Announced, Patch, uncompiled
from ..runtime.unpatched import get_ident, interpreter
from ..runtime.weak import WeakTable
from .counter import StepCounter

_Event = tuple[str, "weakref.ref[Any] | None"]
"""A source of steps, and the optimizer or model."""


class GraphReplays:
    def __init__(self, counter: StepCounter, call: Callable[..., None], traced: Callable[[], bool]) -> None:
        self._counter, self._call, self._traced = counter, call, traced
        self._torch: Any = sys.modules["torch"]
        self._captured: WeakTable[list[_Event]] = WeakTable()
        self._capturing: dict[int, list[_Event]] = {}
        """By thread."""

    def install(self, undo: list[Callable[[], None]]) -> None:
        kind, call, traced = self._torch.cuda.CUDAGraph, self._call, self._traced
        original = kind.replay

        @uncompiled
        def capturing(graph: object) -> None:
            call(self._begin_capture, graph)

        @uncompiled
        def replay(graph: object, *args: Any, **kwargs: Any) -> Any:
            if traced():
                return original(graph, *args, **kwargs)
            try:
                result = original(graph, *args, **kwargs)
            except BaseException as error:
                # The program's traceback must read as it does without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            call(self._replayed, graph)
            return result

        undo.append(Patch(kind, "capture_begin", Announced(kind.capture_begin, capturing)).remove)
        undo.append(Patch(kind, "replay", functools.wraps(original)(replay)).remove)

    def _begin_capture(self, graph: object) -> None:
        self._captured[graph] = self._capturing[get_ident()] = []
        self._counter.divert = self._divert
        self._counter.fast_path.stop()

    def _divert(self, source: str, actor: object) -> bool:
        if source == "explicit" or (events := self._capturing.get(get_ident())) is None:
            return False
        # Asked, and not told by `capture_end`, which a capture that fails may never reach.
        if self._torch._C._cuda_isCurrentStreamCapturing():
            events.append((source, None if actor is None else weakref.ref(actor)))
            return True
        del self._capturing[get_ident()]
        if not self._capturing:
            self._counter.divert = None
        return False

    def _replayed(self, graph: object) -> None:
        if self._torch._C._current_graph_task_id() != -1:
            return  # Part of a backward, as with `make_graphed_callables`.
        for source, weak in self._captured.get(graph) or [("graph", weakref.ref(graph))]:
            if self._counter.accepts(source) and not (source in ("graph", "model") and self._is_in_model()):
                # A graph goes on working after the optimizer that it was captured from is gone.
                actor = None if weak is None else weak()
                self._counter.event(source, graph if weak is not None and actor is None else actor)

    def _is_in_model(self) -> bool:
        inside = self._torch.nn.Module._call_impl.__code__
        return any(frame.f_code is inside for frame in callers(interpreter._getframe(1)))
