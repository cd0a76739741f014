"""Use the hook from threads, across forks and through shutdown. `test_sanitizers.py` runs this.

It calls the allocator of torch's libc10 directly. Importing torch would bury a report about the hook under
those about libraries that were built without the sanitizer.
"""

import _thread
import ctypes
import gc
import importlib.util
import os
import random
import sys
import threading

from recorder.native import BLOCK, _hook

(torch_folder,) = importlib.util.find_spec("torch").submodule_search_locations
c10 = ctypes.CDLL(os.path.join(torch_folder, "lib", "libc10.so"), ctypes.RTLD_GLOBAL)
caller = ctypes.CDLL(sys.argv[1])  # Its calls release the GIL, as torch's do.
caller.take.restype, caller.take.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
caller.give.argtypes = [ctypes.c_void_p]


def churn(seed, turns):
    chance, live = random.Random(seed), []
    for turn in range(turns):
        with gates[seed]:
            # New code objects die all the time, and later ones get their addresses.
            code = compile("caller.take(size)", f"made_{turn % 50}.py", "eval")
            live.append(eval(code, {"caller": caller, "size": chance.choice([1, 500, 70_000])}))
            if len(live) > 700 or chance.random() < 0.4:
                caller.give(live.pop(chance.randrange(len(live))))


def look():
    _hook.advance(1)
    _hook.on_collection("stop", {"collected": 1})
    _hook.collections()
    for address, _, stack, _ in list(BLOCK.iter_unpack(_hook.blocks(10**6)[0]))[:20]:
        _hook.find(address)
        while stack:
            stack = _hook.frame(stack)[0]
    _hook.drain(0)


def fork():
    for gate in gates:
        gate.acquire()
    if (pid := os.fork()) == 0:
        before = _hook.live_bytes()
        caller.take(64)
        os._exit(_hook.live_bytes() != before + 64)
    for gate in gates:
        gate.release()
    assert os.waitpid(pid, 0)[1] == 0


gates = [threading.Lock() for _ in range(3)]
"""Closed for a fork, which a sanitizer's own allocator may not survive while another thread is in it."""
_hook.install(1 << 20, 1 << 12)
gc.callbacks.append(_hook.on_collection)
for seed in range(len(gates)):
    _thread.start_new_thread(churn, (seed, 10**9))  # These still run as Python shuts down.
seen = 0
for turn in range(60):
    _hook.trace(1000 * (turn % 3))
    _hook.sample_stacks(1 << turn % 4)
    while _hook.counts()["allocations"] < 100 * (turn % 10 + 1):
        look()
    if turn % 10 == 4:
        fork()
    if turn % 10 == 9:
        seen += _hook.counts()["allocations"]
        _hook.remove()
        _hook.install(1 << 20, 1 << 12)
# Threads that Python knows, but that stay in C, allocate while it frees their frames.
for _ in range(2):
    _thread.start_new_thread(lambda: eval(compile("caller.churn()", "last.py", "eval")), ())
start = _hook.counts()["allocations"]
while _hook.counts()["allocations"] < start + 5000:
    look()
print("allocations", seen)
