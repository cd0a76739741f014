"""Imports without Qt, hypothesis or an installed memviewer, so that the GPU tests run on a bare server."""

import os
import signal
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.cli import SHARED  # noqa: E402

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["QT_QPA_PLATFORM"] = "offscreen"
os.environ.pop("COLUMNS", None)  # Parallel workers inherit it from readline, and reports would wrap.

# A shell starts a background job with Ctrl-C ignored, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of known cases and real CUDA snapshots beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    """Under `--dist loadgroup`, a file stays on one worker with its fixtures. The programs share none."""
    if item.config.getoption("loadgroup", False) and not item.get_closest_marker("programs"):
        item.add_marker(pytest.mark.xdist_group(str(item.path.relative_to(item.config.rootpath))))
