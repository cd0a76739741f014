"""The optional C extension that sees every allocation of torch's CPU allocator, with its Python stack."""

from __future__ import annotations

import os
import struct
import sys
from typing import Any

from ..format import Stack
from ..runtime.frames import OWN_FOLDER, frame_at
from ..runtime.interruptions import reraise_if_interruption
from ..runtime.unpatched import interpreter

SWITCH = "MEMVIEWER_NO_HOOK"
MOST_BLOCKS = 1 << 24
MOST_STACKS = 1 << 18

BLOCK = struct.Struct("QQII")
"""Address, size, stack number, clock."""
EVENT = struct.Struct("<dqqqIb")
EVENT_COLUMNS = ("time", "address", "size", "step", "stack", "action")

_MOST_CACHED = 4096


class Unavailable(Exception):
    """The message says why there is no hook."""


def install() -> tuple[Any, int]:
    """Hook the torch that the program has imported. Gives the `_hook` module and its clock."""
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        raise Unavailable(f"{SWITCH} is set")
    try:
        from . import _hook
    except ImportError as error:
        reraise_if_interruption(error)
        version = "{}.{}".format(*sys.version_info)
        raise Unavailable(f"it was not built for Python {version} on this platform") from None
    try:
        clock = _hook.install(MOST_BLOCKS, MOST_STACKS)
        _test(_hook)
    except BaseException as error:
        _hook.remove()
        reraise_if_interruption(error)
        raise Unavailable(str(error)) from None
    return _hook, clock


def _test(hook: Any) -> None:
    # A bare storage passes by the dispatcher, so the program's modes and default device play no part.
    size = 64 << 10
    storage, line = sys.modules["torch"].UntypedStorage(size, device="cpu"), interpreter._getframe().f_lineno
    address = storage.data_ptr()
    block = hook.find(address)
    if block is None or block[0] != size:
        raise Unavailable("it did not see a test allocation")
    if not hook.counts()["stacks_ran_out"]:
        number, places = block[1], []
        while number:
            number, *place = hook.frame(number)
            places.append(place)
        if [_test.__code__.co_filename, line, "_test"] not in places:
            raise Unavailable("it gave the wrong line for a test allocation")
    del storage
    if hook.find(address) == block:
        raise Unavailable("it did not see a test block freed")


class Stacks:
    """The hook's stack numbers as `Stack`s, without the recorder's own frames."""

    def __init__(self, hook: Any) -> None:
        self._frame = hook.frame
        self._known: dict[int, Stack] = {}

    def get(self, number: int) -> Stack:
        if len(self._known) > _MOST_CACHED:
            self._known.clear()
        inner = []
        while number and number not in self._known:
            caller, file, line, function = self._frame(number)
            inner.append((number, file, line, function))
            number = caller
        stack = self._known.get(number, ())
        for number, file, line, function in reversed(inner):
            if not file.startswith(OWN_FOLDER):
                stack = (frame_at(file, line, function), *stack)
            self._known[number] = stack
        return stack
