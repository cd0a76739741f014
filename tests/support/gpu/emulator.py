"""Builds the emulated driver and puts programs on it. README.md says what is and is not real."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.cli import ROOT

SOURCES = Path(__file__).parent / "driver"
CONTEXT = 300 << 20
"""The bytes that a process takes on each device that it uses."""
DRIVERS_OWN = 256 << 20
"""NVML counts this as used and in the capacity. CUDA counts it in neither."""

CAN_BUILD = (sys.platform, platform.machine()) == ("linux", "x86_64") and bool(shutil.which("gcc"))
needs_emulator = pytest.mark.skipif(not CAN_BUILD, reason="the emulated driver needs x86-64 Linux and gcc")
"""For tests that use the driver without torch, and so need not be in tests/gpu."""

_COMPILE = "gcc -O1 -g -Wall -shared -fPIC -pthread -D_GNU_SOURCE -Wl,-Bsymbolic,-soname,libcuda.so.1"


@cache
def build():
    """The folder of the libraries. They are built again whenever a source changes."""
    sources = sorted(SOURCES.glob("*.[ch]"))
    digest = hashlib.sha256(_COMPILE.encode() + b"".join(path.read_bytes() for path in sources))
    folder = ROOT / "build" / "emulated-gpu" / digest.hexdigest()[:16]
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:  # another test process may be building too
            draft = Path(drafts, library.name)
            subprocess.run([*_COMPILE.split(), "-o", draft, *SOURCES.glob("*.c"), "-ldl"], check=True)
            for alias in ("libcuda.so", "libnvidia-ml.so.1"):
                Path(drafts, alias).symlink_to(library.name)
                Path(drafts, alias).replace(folder / alias)
            draft.replace(library)
    return folder


def size_in_bytes(size):
    """Of a number of bytes, or of text such as 512MiB or 2GiB."""
    if not (match := re.fullmatch(r"(\d+)(|KiB|MiB|GiB)", str(size))):
        raise ValueError(f"{size} is not a size such as 512MiB or 2GiB")
    return int(match[1]) << {"": 0, "KiB": 10, "MiB": 20, "GiB": 30}[match[2]]


@cache
def _ledgers():
    return tempfile.TemporaryDirectory(prefix="emulated-gpu-")


def emulated_environment(memory="2GiB", devices=1):
    """Variables that give a program new, empty devices. Programs given the same variables share them."""
    descriptor, ledger = tempfile.mkstemp(dir=_ledgers().name)
    os.close(descriptor)
    return {
        "EMULATED_GPU_LEDGER": ledger,
        "EMULATED_GPU_MEMORY": str(size_in_bytes(memory)),
        "EMULATED_GPU_DEVICES": str(devices),
        "EMULATED_GPU_CONTEXT": str(CONTEXT),
        "EMULATED_GPU_CAPABILITY": "80",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        # By name, since LD_PRELOAD cannot hold a path with a space.
        "LD_PRELOAD": _prepend("libcuda.so.1", "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _prepend(str(build()), "LD_LIBRARY_PATH"),
    }


def _prepend(entry, variable):
    return os.pathsep.join(filter(None, [entry, os.environ.get(variable)]))
