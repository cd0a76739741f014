"""The allocator has one history, and the program's use of it comes first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime.main_thread import MainThreadCall
from ...runtime.patches import Patch, remove_all, uncompiled
from ...runtime.unpatched import get_ident
from .devices import backend, torch
from .dumps import accepts, can_omit_traces, is_our_dump, without_lazy_inductor


def _without_history(snapshot: dict[str, Any]) -> dict[str, Any]:
    """What the snapshot would hold had nothing been recorded."""
    for trace in (*snapshot["device_traces"], snapshot.get("external_annotations", [])):
        trace.clear()
    for segment in snapshot["segments"]:
        for entry in (segment, *segment["blocks"]):
            entry["frames"] = []
    return snapshot


class Switch:
    """Turns our recording on and off, and calls `give_way` just before the program touches the history."""

    def __init__(self, give_way: Callable[[], object]) -> None:
        self.theirs = False
        """The program records."""
        self.cheap = True
        """A dump costs little: the program's stacks, if any, have no C++ frames, which can take minutes."""
        self._give_way = give_way
        self._owner: int | None = None
        """The thread that turned ours on."""
        self._caller: int | None = None
        memory, bindings = torch().cuda.memory, torch()._C
        self._can_clear = accepts(memory._record_memory_history_impl, "clear_history")
        self._can_omit_traces = can_omit_traces()
        self._is_enabled: Callable[[], bool] = getattr(bindings, "_cuda_isHistoryEnabled", lambda: False)
        self._ever_theirs = False
        self.notice_theirs()
        wrappers: dict[str, Callable[[Any], object]] = {
            "_cuda_record_memory_history": self._watching,
            "_cuda_record_memory_history_legacy": self._watching,
            "_cuda_isHistoryEnabled": self._hiding_that_it_is_on,
            "_cuda_memorySnapshot": self._hiding_events,
        }
        self._patches = [
            Patch(bindings, name, wrap(getattr(bindings, name)))
            for name, wrap in wrappers.items()
            if hasattr(bindings, name)
        ]

    def notice_theirs(self) -> None:
        """Look for a history that our wrappers did not see start: an earlier one, or one from C++."""
        idle = self._owner is None and not self.theirs
        if idle and torch().cuda.is_initialized() and backend() == "native" and self._is_enabled():
            self.theirs, self._ever_theirs, self.cheap = True, True, False

    def _hiding_that_it_is_on(self, original: Callable[[], bool]) -> Callable[[], bool]:
        """Code that finds a history on does not start its own, and would rely on ours, which we clear."""
        return uncompiled(lambda: self._owner is None and original())

    def _hiding_events(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        def snapshot(*args: Any) -> Any:
            self.notice_theirs()
            if self._ever_theirs or is_our_dump():
                return original(*args)
            return _without_history(without_lazy_inductor(original, *args))

        return snapshot

    def _watching(self, original: Callable[..., None]) -> Callable[..., None]:
        @uncompiled
        def record(enabled: Any, *args: Any, **kwargs: Any) -> None:
            if self._patches and self._caller != get_ident():
                self.theirs = True  # from here on, no thread of ours starts a window
                self._give_way()
                self.theirs = bool(enabled)
                self._ever_theirs |= self.theirs
                self.cheap = not enabled or (args[1:2] == ("python",) and self._can_omit_traces)
                self._owner = None
            original(enabled, *args, **kwargs)

        return record

    def _set(self, enabled: str | None, **options: Any) -> None:
        self._caller = get_ident()
        try:
            torch().cuda.memory._record_memory_history(enabled, **options)
        finally:
            self._caller = None

    def start(self, entries: int) -> None:
        """Record into an empty ring."""
        if not self._can_clear and self._owner is not None:
            self._set(None)
        clear = {"clear_history": True} if self._can_clear else {}
        # No stacks at frees: in torch 2.11, gathering one there can clear an exception that is being raised.
        self._set("all", context="alloc", stacks="python", max_entries=entries, **clear)
        self._owner = self._owner or get_ident()

    def stop(self) -> None:
        """Newer versions add a callback to the thread that turns recording on, and only that thread can
        remove it. Any other idles the recording, until the first calls again."""
        if self._owner is None:
            return
        if self._owner == get_ident() or not self._can_clear:
            self._set(None)
            self._owner = None
        else:
            self._set("state", context=None, stacks="python", clear_history=True)

    @property
    def waits_for_this_thread(self) -> bool:
        return self._owner == get_ident()

    def forget(self) -> None:
        """In a forked child, where the callback of our history would log an error each time it uses CUDA."""
        if self.waits_for_this_thread:
            torch()._C._autograd._clear_callbacks()
        self.unhook()

    def close(self) -> None:
        """A detach comes on a thread of our own, so the main thread is asked to end what it has begun."""
        self.unhook()
        if self._owner is not None:
            MainThreadCall(self._stop_if_its_own).request(torch_ready=True)

    def _stop_if_its_own(self) -> None:
        if self.waits_for_this_thread:
            self.stop()

    def unhook(self) -> None:
        remove_all(self._patches)
