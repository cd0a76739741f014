"""Record many small scripts for the price of one import of torch."""

from memviewer.analysis.diagnosis import diagnose
from memviewer.store import open_run
from tests.support.cli import python, write_script

LAUNCHER = """
    import os, runpy, sys
    import torch, torch._dynamo
    from recorder import Recorder

    for script in sys.argv[1:]:
        if os.fork() == 0:
            with Recorder(script.removesuffix(".py") + ".h5"):
                runpy.run_path(script, run_name="__main__")
            os._exit(0)
        assert os.wait()[1] == 0, script
"""


def record_all(folder, scripts, env=None):
    """From script texts by name to the paths of their recordings."""
    paths = {name: write_script(folder, text, f"{name}.py") for name, text in scripts.items()}
    python(write_script(folder, LAUNCHER, "launcher.py"), *paths.values(), cwd=folder, env=env)
    return {name: path.with_suffix(".h5") for name, path in paths.items()}


def diagnose_all(folder, scripts, env=None):
    """From script texts by name to their findings, without those about the machine's load."""
    found = {}
    for name, path in record_all(folder, scripts, env).items():
        with open_run(str(path)) as run:
            found[name] = [finding for finding in diagnose(run) if finding.kind != "contention"]
    return found


UNRECORDED = """
    import ctypes, os, runpy, sys
    import torch, torch._dynamo
    from torch.optim.optimizer import register_optimizer_step_post_hook

    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [(n, ctypes.c_size_t) for n in names]})
    for script in sys.argv[1:]:
        if os.fork() == 0:
            sizes = []
            in_use = lambda *_: sizes.append(mallinfo().uordblks + mallinfo().hblkhd)
            register_optimizer_step_post_hook(in_use)
            runpy.run_path(script, run_name="__main__")
            half = len(sizes) // 2
            print((sizes[-1] - sizes[-1 - half]) / half, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0, script
"""


def malloc_rates(folder, scripts):
    """The bytes that each script gains per optimizer step, by malloc's own count and with no recorder."""
    paths = [write_script(folder, text, f"{name}.py") for name, text in scripts.items()]
    done = python(write_script(folder, UNRECORDED, "unrecorded.py"), *paths, cwd=folder)
    return dict(zip(scripts, map(float, done.stdout.split()), strict=True))
