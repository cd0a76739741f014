"""Start the recorder inside a running process, and make it leave again."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from memviewer.attach import injectors, targets
from memviewer.attach.payload import payload
from memviewer.common.errors import MemviewerError
from recorder.launch import control
from recorder.native import building
from recorder.system.lifetimes import is_running

_LEAVING_SECONDS = 15.0


def check(process: psutil.Process) -> None:
    """Raise an error with its remedy if the injection is sure to fail, before the process is touched."""
    pid, watch = process.pid, "without --inject it is watched from outside"
    if sys.platform != "linux":
        raise MemviewerError(f"--inject works on Linux only; {watch}")
    try:
        if os.geteuid() not in (0, process.uids().effective):
            raise PermissionError
        version = targets.python_version(process)
        apart = any(
            os.readlink(f"/proc/{pid}/ns/{ns}") != os.readlink(f"/proc/self/ns/{ns}")
            for ns in ("pid", "user")
        )
        apart = apart or not os.path.samefile(f"/proc/{pid}/root", "/")
        tracer = Path(f"/proc/{pid}/status").read_bytes().partition(b"TracerPid:")[2].split()[:1]
        stopped = process.status() == psutil.STATUS_STOPPED
    except (PermissionError, psutil.AccessDenied):
        raise MemviewerError(
            f"no permission to enter process {pid}: run this as its owner, or with sudo"
        ) from None
    except (OSError, psutil.Error):
        raise MemviewerError(f"process {pid} has ended") from None
    if version is None:
        raise MemviewerError(
            f"process {pid} is not Python; {watch}, and `memviewer attach` lists those that are"
        )
    if version and version < (3, 10):
        raise MemviewerError(f"process {pid} runs a Python older than 3.10; {watch}")
    if apart:
        raise MemviewerError(f"process {pid} is in another container; run `memviewer attach` inside it")
    if tracer not in ([], [b"0"]):
        raise MemviewerError(
            f"process {pid} is held by a debugger, process {int(tracer[0])}; close that first"
        )
    if stopped:
        raise MemviewerError(f"process {pid} is stopped; let it go on first, with `fg` or `kill -CONT {pid}`")
    if not _has_remote_exec(version):
        injectors.find_gdb()


def _has_remote_exec(version: tuple[int, ...] | None) -> bool:
    return not version or version >= (3, 14)


def become_owner(process: psutil.Process) -> None:
    """Under sudo, go on as the target's user, who has to write to the spool. Only `enter` is root."""
    user, group = process.uids().effective, process.gids().effective
    if user != os.geteuid():
        import pwd

        try:
            account = pwd.getpwuid(user)
            os.initgroups(account.pw_name, group)
            os.environ["HOME"] = account.pw_dir
        except KeyError:
            os.setgroups([])
        os.setgid(group)
        os.setresuid(user, user, 0)


@contextmanager
def _last_use_of_root() -> Iterator[None]:
    user, _, saved = os.getresuid()
    os.setresuid(saved, saved, saved)
    try:
        yield
    finally:
        os.setresuid(user, user, user)


class Injection:
    def __init__(self, process: psutil.Process, spool: str) -> None:
        self._process, self._spool = process, spool
        self._invitation, self._ticket, self._answer = (
            Path(spool, name) for name in (control.INVITATION, control.TICKET, control.ANSWER)
        )

    def enter(self) -> None:
        """The recorder starts when the target's main thread next runs Python code."""
        self._build_hook()
        self._invitation.touch(0o600)
        source = payload(self._spool)
        try:
            with _last_use_of_root():
                modern = _has_remote_exec(targets.python_version(self._process))
                if not (modern and injectors.by_remote_exec(self._process, source)):
                    injectors.by_gdb(self._process, source)
        except psutil.Error:
            raise MemviewerError(f"process {self._process.pid} has ended") from None

    def _build_hook(self) -> None:
        """Have the target's Python build it out here, where the compiler is no child of the target.

        Under sudo that runs as the target's user, since `exec` drops the saved id of root.
        """
        with suppress(OSError, psutil.Error):
            python = self._process.exe()
            if os.path.basename(python).startswith("python"):
                subprocess.run([python, "-I", building.__file__], capture_output=True)

    def has_started(self) -> bool:
        try:
            failure = self._answer.read_text(errors="replace")[:1000]
        except OSError:
            return False
        if failure:
            raise MemviewerError(f"the recorder could not start in process {self._process.pid}: {failure}")
        return True

    def leave(self) -> None:
        """Cancel a pending injection, or wait until the recorder has removed its hooks."""
        with suppress(OSError):
            self._invitation.unlink()
            return
        self._ticket.unlink(missing_ok=True)
        deadline = time.monotonic() + _LEAVING_SECONDS
        with suppress(MemviewerError):
            while self.has_started() and is_running(self._process.pid, 0) and time.monotonic() < deadline:
                time.sleep(0.02)
