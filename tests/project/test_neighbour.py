"""A program must not be able to tell `memviewer run` from `python`."""

import json
import os
import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.support.cli import execute, memviewer, python, report, write_script
from tests.support.targets import attached, running

pytestmark = pytest.mark.full

INSTALLED = Path(sysconfig.get_path("scripts"), "memviewer")
PROGRAM = """
    import json, os, sys
    import __main__
    import recorder, sitecustomize

    print(json.dumps({
        "argv": sys.argv,
        "name": __name__,
        "file": __file__,
        "spec": __spec__ and __spec__.name,
        "globals": sorted(vars(__main__)),
        "path": sys.path,
        "cwd": os.getcwd(),
        "flags": list(sys.flags),
        "recorder": recorder.WHOSE,
        "sitecustomize": [sitecustomize.__file__, sys.customized],
        "input": sys.stdin.read(),
    }))
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my $project's 実験 [1]"
    write_script(folder, PROGRAM, "train.py")
    write_script(folder, "WHOSE = 'mine'", "recorder.py")
    write_script(
        folder / "site", "import sys\nsys.customized = getattr(sys, 'customized', 0) + 1", "sitecustomize.py"
    )
    return folder


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["site/../train.py"]], ids=" ".join)
@pytest.mark.parametrize("launcher", ["installed", "python -m"])
def test_a_program_with_its_own_recorder_and_sitecustomize_runs_unchanged(project, program, launcher):
    words = [*program, "-o", "two words", "--", "--help", "", "é"]
    how = {"cwd": project, "env": {"PYTHONPATH": project / "site"}, "input": "typed"}
    plain = json.loads(python(*words, **how).stdout)
    run = ["run", "-o", "my run (é).h5", *words]
    recorded = execute(INSTALLED, *run, **how) if launcher == "installed" else memviewer(*run, **how)
    assert json.loads(recorded.stdout) == plain
    assert (plain["recorder"], plain["sitecustomize"][1]) == ("mine", 1)
    assert report(project / "my run (é).h5")["ended"] == "exit"


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_such_a_program_sees_no_change_while_the_recorder_is_injected(project):
    program = """
        import __main__, recorder, sitecustomize

        def view():
            ours = sys.modules["recorder"], sys.modules["sitecustomize"]
            return list(sys.argv), list(sys.path), sorted(vars(__main__)), ours, sys.customized

        def main():
            before = view()
            ready()
            while wanted():
                time.sleep(0.01)
            print(view() == before, "_memviewer_recorder" in sys.modules)

        main()
    """
    with running(project, program, env={"PYTHONPATH": project / "site"}) as target:
        with attached(target, "--inject") as attach:
            attach.wait_for("recording process")
            assert target.finish() == "True True\n"
            attach.detach()
        assert report(project / "run.h5")["processes"][0]["pid"] == target.pid


def test_nothing_is_written_beside_the_source_or_the_recording_that_is_read(tmp_path):
    source, results = tmp_path / "source", tmp_path / "results"
    script = write_script(source, "print('done')")
    results.mkdir()
    # Permissions do not bind root, so the folders' times are checked too.
    source.chmod(0o555)
    touched = source.stat().st_mtime_ns
    assert memviewer("run", "-o", results / "run.h5", script.name, cwd=source).stdout == "done\n"
    assert source.stat().st_mtime_ns == touched and os.listdir(results) == ["run.h5"]
    results.chmod(0o555)
    touched = results.stat().st_mtime_ns
    assert report(results / "run.h5")["ended"] == "exit" and results.stat().st_mtime_ns == touched
