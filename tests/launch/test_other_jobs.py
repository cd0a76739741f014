"""Jobs that share an output on a network filesystem, and cannot see each other's temporary folders."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from memviewer.store import open_run
from recorder.journal import spool
from recorder.writer.preview import Preview
from tests.support.cli import ROOT, environment, execute, memviewer, refusal, report, wait_until, write_script
from tests.support.journals import Loop
from tests.support.synthetic import Synthetic

pytestmark = pytest.mark.full

# No file server is at hand, so the job is told that the working folder is on one.
RUN = """
    import os, sys
    from recorder.system import files

    here = os.getcwd()
    files.is_on_network = lambda folder: os.path.realpath(folder).startswith(here)
    from memviewer.commands.main import main

    sys.exit(main(["run", "train.py", *sys.argv[1:]]))
"""
TRAIN = """
    import os, sys, time
    from recorder import Recorder

    recorder = Recorder().start()
    for step in range(int(sys.argv[1])):
        recorder.step()
    print("stepped", flush=True)
    sys.stdin.read()
"""
PRIVATE = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$TMPDIR" && exec "$@"', "sh"]


def test_the_second_job_on_a_node_leaves_the_first_alone(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    if (
        not shutil.which("unshare")
        or execute(*PRIVATE, "true", env={"TMPDIR": temporary}, code=None).returncode
    ):
        pytest.skip("this user may not make a private mount")
    folder = write_script(tmp_path / "home", TRAIN).parent
    command = [*PRIVATE, sys.executable, write_script(tmp_path, RUN, "job.py")]
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "70"], cwd=folder, env=environment(TMPDIR=temporary), **how) as first:
        assert first.stdout.readline() == "stepped\n"
        second = execute(*command, "30", cwd=folder, env={"TMPDIR": temporary})
        assert "still being recorded" in refusal("recover", folder / "run.h5")
        assert "run.h5: 70 steps" in first.communicate()[1]
    assert "run-2.h5: 30 steps" in second.stderr
    assert [report(folder / name)["steps"] for name in ("run.h5", "run-2.h5")] == [70, 30]


def test_a_claim_whose_time_is_a_minute_old_on_another_machine_is_still_live(tmp_path):
    with Synthetic(output := tmp_path / "run.h5", finished=False) as made:
        made.add_process(0)
        made.add_steps(1, 20)
    with open_run(output) as run:
        recording = run.identity
    (claim := tmp_path / "run.h5.journal").mkdir()
    (claim / "owner").write_text(f'["{recording}", "elsewhere", "", "/tmp/memviewer-spool-{recording}"]')
    for silence, is_live in ((62, True), (300, False)):
        os.utime(claim, (time.time() - silence,) * 2)
        with open_run(output) as run:
            assert run.live == is_live
    assert f"The rest is in elsewhere:/tmp/memviewer-spool-{recording}" in run.warnings[0]


def test_a_job_whose_claim_was_taken_recovers_and_reports_its_own_recording(tmp_path):
    program = """
        import os, shutil, subprocess, sys
        from recorder import Recorder
        from tests.support.journals import signal_writer

        signal_writer(os.path.abspath("run.h5"), 9)
        recorder = Recorder().start()
        for step in range(70):
            recorder.step()
        shutil.rmtree("run.h5.journal")
        other = "from recorder import Recorder\\nwith Recorder() as recorder: recorder.step()"
        del os.environ["MEMVIEWER_OPTIONS"]
        subprocess.run([sys.executable, "-c", other])
    """
    write_script(tmp_path, program)
    done = memviewer("run", "train.py", cwd=tmp_path, env={"PYTHONPATH": ROOT})
    assert "run-2.h5: 70 steps" in done.stderr and report(tmp_path / "run.h5")["steps"] == 1


def bytes_of(path):
    with suppress(FileNotFoundError):
        return path.read_bytes()


def test_the_reader_of_a_stale_copy_is_told_its_age_and_where_the_rest_is(tmp_path):
    began = time.time()
    with Loop(output := tmp_path / "out.h5") as loop:
        content = wait_until(lambda: bytes_of(output))
        (copy := tmp_path / "sent.h5").write_bytes(content)
        loop.advance(3000).stop()
    (warning,) = (one["text"] for one in report(copy)["warnings"] if "ago" in one["text"])
    age = float(warning.partition("up to ")[2].split()[0])
    assert 3 <= age <= time.time() - began + 1
    assert warning.endswith(f"The rest is in {os.uname().nodename}:{output}.")


def test_the_copy_of_a_large_live_file_is_renewed(tmp_path):
    output = tmp_path / "out.h5"
    os.mkdir(spool.claim_of(str(output)))
    preview = Preview(str(output))
    for size in (1, 70 << 20):
        with open(spool.live_of(str(output)), "wb") as live:
            live.truncate(size)
        wait_until(lambda size=size: (preview.renew(), output.stat().st_size == size)[1], 5)
