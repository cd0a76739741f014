"""Which file a run gets."""

import json
import os
import stat
from pathlib import Path

import pytest

from memviewer.store import open_run, open_runs
from recorder.journal import Journal
from recorder.launch import folders, output_name
from recorder.launch.writer_process import start_writer
from recorder.system.files import is_on_network
from tests.support.cli import ROOT, python, wait_until, write_script
from tests.support.journals import Loop, checked_steps, writers_of


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_existing_files_are_moved_aside(tmp_path):
    (tmp_path / "run.h5").write_text("newer")
    (tmp_path / "run.1.h5").write_text("older")
    writer = start_writer(tmp_path / "run.h5")
    assert stat.S_IMODE(os.stat(writer.spool).st_mode) == 0o700
    writer.finish()
    assert names(tmp_path) == ["run.1.h5", "run.2.h5", "run.h5"]
    assert [(tmp_path / f"run.{n}.h5").read_text() for n in (1, 2)] == ["older", "newer"]


def test_racing_ranks_share_one_recording_and_do_not_wait_for_each_other(tmp_path):
    (output := tmp_path / "run.h5").write_text("old")
    ranks = [Loop(output, env={"RANK": rank, "MASTER_PORT": 29500}) for rank in range(3)]
    with ranks[0], ranks[1], ranks[2]:
        for loop in ranks:
            loop.advance()
        assert len(writers_of(output)) == 1
        for loop in ranks:
            loop.ask_to_stop()
            assert loop.process.wait(120) == 0
    assert names(tmp_path) == ["run.1.h5", "run.h5"]
    with open_run(output) as run:
        steps = {process.rank: checked_steps(run, process.index) for process in run.processes()}
    assert steps == {rank: loop.steps for rank, loop in enumerate(ranks)}


def test_unrelated_runs_with_one_path_get_a_file_each(tmp_path):
    with Loop(tmp_path / "run.h5") as one, Loop(tmp_path / "run.h5") as other:
        for loop in (one.advance(), other.advance()):
            loop.stop()
    assert names(tmp_path) == ["run-2.h5", "run.h5"]
    runs = open_runs([tmp_path])
    assert sorted(map(checked_steps, runs)) == sorted([one.steps, other.steps])
    for run in runs:
        run.close()


def test_a_name_that_another_machine_holds_is_left_alone(tmp_path):
    (tmp_path / "run.h5").write_text("theirs")
    (tmp_path / "run.h5.journal").mkdir()
    (tmp_path / "run.h5.journal" / "owner").write_text(
        json.dumps(["1", "elsewhere", output_name.launch_name(), ""])
    )
    writer = start_writer(tmp_path / "run.h5")
    writer.finish()
    assert Path(writer.output).name == f"run-{os.uname().nodename}.h5"
    assert (tmp_path / "run.h5").read_text() == "theirs"


def test_journals_stay_on_a_local_disk_when_the_output_is_on_the_network(tmp_path, monkeypatch):
    (shared := tmp_path / "home dir").mkdir()
    mounts = tmp_path / "mounts"
    mounts.write_text(f"/dev/vda / ext4 rw 0 0\nfiler:/home {tmp_path}/home\\040dir nfs4 rw 0 0\n")
    monkeypatch.setattr(folders, "is_on_network", lambda folder: is_on_network(folder, str(mounts)))
    writer = start_writer(shared / "run.h5")
    journal = Journal(writer.spool, pytest.fail)
    journal.write({"steps": [{"step": 1, "rss": 7}]})
    journal.close()
    with open_run(writer.output) as run:
        wait_until(lambda: (run.refresh(), checked_steps(run))[1])
        assert run.live and not Path(writer.spool).is_relative_to(shared)
    assert not list(shared.glob("run.h5.journal/*-*.0"))
    writer.finish()
    assert names(shared) == ["run.h5"] and not os.path.exists(writer.spool)


def test_the_writer_is_no_child_and_works_beside_a_recorder_py_of_the_users(tmp_path):
    write_script(tmp_path, "raise SystemExit('the wrong recorder')", "recorder.py")
    write_script(tmp_path, "raise SystemExit('the wrong h5py')", "numpy.py")
    program = f"""
        import importlib, os, sys, types
        sys.modules["private"] = package = types.ModuleType("private")
        package.__path__ = [{str(ROOT / "recorder")!r}]
        writer = importlib.import_module("private.launch.writer_process").start_writer("run.h5")
        assert "h5py" not in sys.modules
        try:
            os.wait()
        except ChildProcessError:
            writer.finish()
            print(sorted(os.listdir()))
    """
    done = python(write_script(tmp_path, program), cwd=tmp_path, env={"PYTHONPATH": "."})
    assert (done.stdout, done.stderr) == ("['numpy.py', 'recorder.py', 'run.h5', 'train.py']\n", "")
