"""Attaching without injection to a process on the emulated driver. No torch is needed."""

import pytest

from memviewer.store import open_run
from tests.support.cli import wait_until
from tests.support.gpu import MIB
from tests.support.gpu.emulator import emulated_environment, needs_emulator
from tests.support.gpu.neighbours import neighbour
from tests.support.targets import attached, running

pytestmark = [needs_emulator, pytest.mark.full]

ON_THE_SECOND_DEVICE = """
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cudaSetDevice(1) == 0
    ready()
    for line in sys.stdin:
        assert driver.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(line))) == 0
"""


def wait_for_free(path, size):
    def seen():
        with open_run(path) as run:
            return size in run.table("gpu_watch")["free_bytes"]

    wait_until(seen)


@pytest.mark.parametrize(
    ("nvml", "words"), [("", "500 MiB +200 MiB in"), ("windows", "the driver gives no figure by process")]
)
def test_the_growth_and_the_room_on_the_gpu_are_printed(tmp_path, nvml, words):
    env = emulated_environment("1GiB", 2) | {"EMULATED_GPU_NVML": nvml}
    with (
        neighbour(env, 124 * MIB, device=1),
        running(tmp_path, ON_THE_SECOND_DEVICE, env=env) as target,
        attached(target, env=env) as attach,
    ):
        attach.wait_for("--inject would add")
        wait_for_free(tmp_path / "run.h5", 600 * MIB)
        target.tell(str(200 * MIB))
        wait_for_free(tmp_path / "run.h5", 400 * MIB)
        attach.detach()
        target.finish()
    heading, line = attach.said.splitlines()[-2:]
    assert "gpu:1" in heading and "400 MiB of 1.25 GiB is free" in heading
    assert words in " ".join(line.split()) and "gpu:0" not in attach.said
