"""Find or build the hook for a Python other than the one that memviewer was installed for.

This file imports nothing of the package: `setup.py` takes the compiler's flags from it, and any Python can
run it to build the hook for itself.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec

FOLDER = os.path.dirname(os.path.abspath(__file__))
FILE_NAME = "_hook" + EXTENSION_SUFFIXES[0]
PYTHON = "{}.{}".format(*sys.version_info)

_OLDEST, _NEWEST = (3, 10), (3, 14)
"""As in `frames.h`."""
_PATIENCE = 120.0
"""Seconds for the compiler, and for another job that is running it."""


class CannotBuild(Exception):
    """The message says why, and what mends it."""


def sources(suffix: str) -> list[str]:
    return [os.path.join(FOLDER, name) for name in sorted(os.listdir(FOLDER)) if name.endswith(suffix)]


@cache
def digest() -> str:
    """Return a name for this state of the C source. Each build carries it."""
    import hashlib

    total = hashlib.sha256()
    for path in sources(".c") + sources(".h"):
        with open(path, "rb") as file:
            total.update(file.read())
    return total.hexdigest()[:20]


def compiler_flags() -> list[str]:
    # torch throws C++ exceptions through the hook's frames.
    return ["-O2", "-fexceptions", "-fvisibility=hidden", "-fno-plt", f'-DSOURCE_DIGEST="{digest()}"']


def cache_folder() -> str:
    """Machines that share a home folder may differ in their C library."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    library = "libc"
    with suppress(ValueError, OSError):
        library = (os.confstr("CS_GNU_LIBC_VERSION") or library).replace(" ", "")
    return os.path.join(base, "memviewer", f"hook-{digest()}-{sys.version.split()[0]}-{library}")


def built_elsewhere() -> list[str]:
    """Return the folders with a hook of this source for this Python: its own memviewer's, or the cache."""
    folders = [cache_folder()]
    with suppress(ImportError, ValueError):
        if (spec := find_spec("memviewer")) and spec.origin:
            folders.insert(
                0, os.path.join(os.path.dirname(os.path.dirname(spec.origin)), "recorder", "native")
            )
    return list(filter(_has_hook, folders))


def _has_hook(folder: str) -> bool:
    with suppress(OSError), open(os.path.join(folder, FILE_NAME), "rb") as file:
        return digest().encode() in file.read()
    return False


def build(folder: str) -> None:
    """Put a hook into `folder`, unless another job has. Raises OSError if that cannot be written."""
    command = _compile_command()
    os.makedirs(folder, 0o700, exist_ok=True)
    draft = os.path.join(folder, f".{os.urandom(8).hex()}")
    with _locked(os.path.join(folder, ".lock")):
        try:
            if not _has_hook(folder):
                _compile([*command, "-o", draft])
                os.replace(draft, os.path.join(folder, FILE_NAME))  # Nobody may load half a file.
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)


def _compile_command() -> list[str]:
    import shlex
    import shutil
    import sysconfig

    if not _OLDEST <= sys.version_info[:2] <= _NEWEST or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise CannotBuild("it needs CPython {}.{} to {}.{}, with the GIL".format(*_OLDEST, *_NEWEST))
    given = shlex.split(os.environ.get("CC", ""))
    candidates = [given] if given else [["gcc"], ["cc"], ["clang"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    headers = sysconfig.get_path("include")
    has_headers = os.path.exists(os.path.join(headers, "Python.h"))
    if compiler is None or not has_headers:
        lacking = "there is no C compiler" if compiler is None else "Python's headers are missing"
        raise CannotBuild(f"{lacking}. To mend that: {_install_command(has_headers)}")
    return [*compiler, "-shared", "-fPIC", *compiler_flags(), f"-I{headers}", *sources(".c"), "-ldl"]


def _install_command(has_headers: bool) -> str:
    """Return the command that installs a compiler on this system, and Python's headers if they lack."""
    if os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")):
        return f"conda install -p {sys.base_prefix} -c conda-forge gcc"
    sudo = "sudo " if os.geteuid() else ""
    if os.path.exists("/etc/debian_version"):
        headers = "" if has_headers else f" python{PYTHON}-dev"
        return f"{sudo}apt-get update && {sudo}apt-get install -y gcc libc6-dev{headers}"
    if os.path.exists("/etc/alpine-release"):
        return f"{sudo}apk add gcc musl-dev" + ("" if has_headers else " python3-dev")
    return f"{sudo}dnf install -y gcc" + ("" if has_headers else f" python{PYTHON}-devel")


def _compile(command: list[str]) -> None:
    import subprocess

    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotBuild(f"{command[0]} did not run to its end ({type(error).__name__})") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0].replace(FOLDER + os.sep, "")[:200] if errors else f"exit code {done.returncode}"
        raise CannotBuild(f"{command[0]} failed ({cause}). To mend that: {_install_command(True)}")


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Keep the ranks of a job from compiling side by side. Where that fails, each does so, without harm."""
    import fcntl

    deadline = time.monotonic() + _PATIENCE
    with open(path, "ab") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
                continue
            except OSError:
                pass  # a filesystem without locks
            break
        yield


if __name__ == "__main__":
    try:
        if not _has_hook(FOLDER) and not built_elsewhere():
            build(cache_folder())
    except (CannotBuild, OSError) as reason:
        sys.exit(f"no allocation hook for Python {PYTHON}: {reason}")
