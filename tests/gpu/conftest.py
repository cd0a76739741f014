"""Every test in this folder needs a CUDA build of torch, and gets a card or the emulated driver."""

import platform

import pytest

from tests.support.gpu import machine


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    here = machine()
    here.test_needs_emulator = bool(item.get_closest_marker("emulated"))
    if here.has_card and not here.test_needs_emulator:
        return
    if not (here.cuda or "").startswith("13.") or platform.machine() != "x86_64":
        pytest.skip("the emulated driver needs x86-64 and torch built for CUDA 13: see `make test-cuda`")
