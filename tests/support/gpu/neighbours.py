"""Other processes on an emulated device. They need no torch."""

import subprocess
import sys
from contextlib import contextmanager

from tests.support.cli import environment

_PROGRAM = """
import ctypes, sys
driver = ctypes.CDLL("libcuda.so.1")
assert driver.cudaSetDevice(int(sys.argv[1])) == 0
for line in sys.stdin:
    assert driver.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(line))) == 0
    print("done", flush=True)
"""


class Neighbour:
    def __init__(self, process):
        self._process, self.pid = process, process.pid

    def take(self, size):
        print(size, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"


@contextmanager
def neighbour(env, size, lists="compute", device=0):
    """Holds `size` bytes in all on a device of `env`. `lists` are those of NVML that show it."""
    env = environment(**env | {"EMULATED_GPU_LISTS": lists, "EMULATED_GPU_CONTEXT": 0})
    command = [sys.executable, "-S", "-c", _PROGRAM, str(device)]
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        (started := Neighbour(process)).take(size)
        yield started
