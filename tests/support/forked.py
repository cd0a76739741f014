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


def diagnose_all(folder, scripts, env=None):
    """From script texts by name to their findings, without those about the machine's load."""
    paths = {name: write_script(folder, text, f"{name}.py") for name, text in scripts.items()}
    python(write_script(folder, LAUNCHER, "launcher.py"), *paths.values(), cwd=folder, env=env)
    found = {}
    for name, path in paths.items():
        with open_run(str(path.with_suffix(".h5"))) as run:
            found[name] = [finding for finding in diagnose(run) if finding.kind != "contention"]
    return found
