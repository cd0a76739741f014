"""Builds of torch for AArch64 take CPU tensors from a mimalloc of their own, which glibc does not count."""

import ctypes.util
import shutil

import pytest

from tests.support.cli import execute, record

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not (shutil.which("gcc") and ctypes.util.find_library("mimalloc")), reason="needs mimalloc"
    ),
]

# Preloaded, this takes the place of c10::alloc_cpu and c10::free_cpu, and leaves malloc to glibc.
TO_MIMALLOC = """
#include <dlfcn.h>
#include <stddef.h>

static void *(*allocate)(size_t, size_t);
static void (*release)(void *);

__attribute__((constructor)) static void load(void) {
    void *library = dlopen("libmimalloc.so.2", RTLD_NOW | RTLD_LOCAL);
    allocate = dlsym(library, "mi_malloc_aligned");
    release = dlsym(library, "mi_free");
}
void *_ZN3c109alloc_cpuEm(size_t size) { return size ? allocate(size, 64) : NULL; }
void _ZN3c108free_cpuEPv(void *block) { release(block); }
"""
LOOP = """
    import ctypes, torch

    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.c_void_p
    model = torch.nn.Linear(256, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    batches, kept = [torch.ones(512, 256) for _ in range({stock})], []
    for step in range(200):
        batch = batches.pop() if batches else torch.ones(512, 256)
        model(batch).mean().backward()
        optimizer.step()
        {leak}
"""
BATCH = 512 * 256 * 4


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    library = tmp_path_factory.mktemp("mimalloc") / "to_mimalloc.so"
    execute("gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-ldl", input=TO_MIMALLOC)
    return {"LD_PRELOAD": library}


@pytest.mark.parametrize(
    ("stock", "leak", "expected"),
    [
        (200, "pass", {}),
        (0, "kept.append(batch)", {"tensor-accumulation": BATCH}),
        (200, "ctypes.memset(malloc(100_000), 1, 100_000)", {"native": 100_000}),
    ],
    ids=["draining a list", "keeping tensors", "a native leak beside the draining"],
)
def test_growth_is_what_the_loop_keeps(tmp_path, preload, stock, leak, expected):
    recording = record(tmp_path, LOOP.format(stock=stock, leak=leak), env=preload)
    assert recording.report["verdict"] == ("leak" if expected else "no-leak")
    assert {one["kind"]: one["bytes_per_step"] for one in recording.leaks} == pytest.approx(expected, rel=0.1)
