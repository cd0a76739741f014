"""A program whose Python has no hook from memviewer's installation still gets one, or is told what to do.

`make test-versions` names another Python in OTHER_PYTHON. Otherwise it is this one, under a copy of memviewer
that was never built.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli import ROOT, execute, memviewer, report, write_script

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc"),
]

OTHER = os.environ.get("OTHER_PYTHON", sys.executable)
TRAIN = """
    import os
    import torch

    weight = torch.ones(1024, 1024, requires_grad=True)
    for step in range(3):
        weight.grad = None
        weight.sum().backward()
        scratch = torch.empty(8 << 20, dtype=torch.uint8)
        del scratch
    try:
        print(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        print("no child")
"""
PEAK = (4 + 4 + 8) << 20
"""The weight, its gradient and the scratch."""


class Setting:
    """An unbuilt memviewer, an empty cache, and a compiler that counts its runs."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        for package in ("memviewer", "recorder"):
            shutil.copytree(ROOT / package, folder / "tool" / package, ignore=shutil.ignore_patterns("*.so"))
        compiler = write_script(folder, f'#!/bin/sh\necho >> {folder}/runs\nexec gcc "$@"\n', "counting-cc")
        compiler.chmod(0o755)
        self.env = {"XDG_CACHE_HOME": self.cache, "CC": compiler, "PYTHONPATH": None}
        self.script = write_script(folder, TRAIN)

    def run(self, name, *command, **env):
        """The copy is found through the working folder, so that the program does not see it."""
        output = self.folder / f"{name}.h5"
        command = command or (OTHER, self.script)
        done = memviewer("run", "-o", output, "--", *command, cwd=self.folder / "tool", env=self.env | env)
        return done, report(output)

    @property
    def compilations(self):
        runs = self.folder / "runs"
        return len(runs.read_text()) if runs.exists() else 0

    def make_the_programs_own_hook_stale(self):
        """As when its environment has another release of memviewer."""
        with open(self.folder / "tool" / "recorder" / "native" / "hook.h", "a") as header:
            header.write("\n")


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


def assert_has_the_peak(done, told):
    assert done.stdout == "no child\n" and told["gaps"] == []
    assert told["anatomy"][0]["bytes"] == pytest.approx(PEAK, rel=0.01)


def test_jobs_that_start_together_build_it_once_and_later_ones_find_it(setting):
    setting.make_the_programs_own_hook_stale()
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(setting.run, ("first", "second")))
    for result in (*results, setting.run("later")):
        assert_has_the_peak(*result)
    assert setting.compilations == 1


@pytest.mark.skipif(sys.executable != OTHER, reason="the other Python has no memviewer")
class TestOnThisPython:
    def test_the_programs_own_environment_lends_a_hook_of_the_same_source(self, setting):
        assert_has_the_peak(*setting.run("run"))
        assert setting.compilations == 0 and not setting.cache.exists()

    def test_a_user_without_a_home_gets_one_for_the_run(self, setting):
        setting.make_the_programs_own_hook_stale()
        assert_has_the_peak(*setting.run("run", XDG_CACHE_HOME="/proc/nowhere"))

    def test_without_a_compiler_it_says_so_first_and_once(self, setting):
        setting.make_the_programs_own_hook_stale()
        twice = f"{OTHER} -c 'import sys; print(1, file=sys.stderr)'; {OTHER} -c pass"
        done, _ = setting.run("run", "sh", "-c", twice, CC="no-such-compiler")
        told, printed = done.stderr.splitlines()[:2]
        assert "no C compiler. To mend that: " in told and "install" in told and printed == "1"
        assert done.stderr.count("To mend that") == 1

    def test_a_python_without_torch_builds_nothing(self, setting):
        execute(sys.executable, "-m", "venv", "--without-pip", setting.folder / "bare")
        done, _ = setting.run("run", setting.folder / "bare" / "bin" / "python", "-c", "pass")
        assert setting.compilations == 0 and "hook" not in done.stderr
