"""The hook under AddressSanitizer and ThreadSanitizer, with threads, forks and Python's shutdown."""

import platform
import sys
from pathlib import Path

import pytest

from tests.native.test_builds import build, pytestmark  # noqa: F401
from tests.support.cli import execute

# The hook patches the slots of libraries with torch's names.
CALLER = """
#include <stddef.h>
void *_ZN3c109alloc_cpuEm(size_t);
void _ZN3c108free_cpuEPv(void *);
void *take(size_t size) { return _ZN3c109alloc_cpuEm(size); }
void give(void *address) { _ZN3c108free_cpuEPv(address); }
void churn(void) { for (;;) give(take(70000)); }
"""


@pytest.mark.sanitize
@pytest.mark.parametrize(("kind", "runtime"), [("address", "libasan.so"), ("thread", "libtsan.so")])
def test_a_sanitizer_finds_nothing(tmp_path, kind, runtime):
    flags = f"-g -fsanitize={kind} -Wall -Werror"
    assert build(tmp_path, CC="gcc", CFLAGS=flags, LDFLAGS=flags)
    caller = tmp_path / "libtorch_cpu.so"
    execute("gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", caller, input=CALLER)
    runtimes = [execute("gcc", f"-print-file-name={n}").stdout.strip() for n in (runtime, "libstdc++.so.6")]
    variables = [
        f"LD_PRELOAD={' '.join(runtimes)}",
        f"PYTHONPATH={tmp_path}",
        "PYTHONMALLOC=malloc",
        "ASAN_OPTIONS=detect_leaks=0",
        "TSAN_OPTIONS=report_thread_leaks=0:atexit_sleep_ms=100",
    ]
    # gcc's sanitizers do not start with every layout that a recent kernel picks at random.
    fixed = ["setarch", platform.machine(), "-R"]
    launcher = fixed if execute(*fixed, "true", code=None).returncode == 0 else []
    stress = Path(__file__).with_name("stress.py")
    done = execute(*launcher, "env", *variables, sys.executable, stress, caller, cwd=tmp_path)
    assert "Sanitizer" not in done.stderr and int(done.stdout.split()[1]) >= 6000
