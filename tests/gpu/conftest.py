"""Every test in this folder needs a CUDA build of torch, and gets a card or the emulated driver."""

import pytest

from tests.support.gpu import machine
from tests.support.gpu.emulator import CAN_BUILD


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    here = machine()
    here.test_needs_emulator = bool(item.get_closest_marker("emulated"))
    if here.has_card and not here.test_needs_emulator:
        return
    if not (here.cuda or "").startswith("13.") or not CAN_BUILD:
        pytest.skip("the emulated driver needs x86-64 Linux, gcc and torch for CUDA 13: see `make test-cuda`")
