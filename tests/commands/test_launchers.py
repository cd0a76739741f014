"""Any command is recorded, with the output and exit code that it has unrecorded."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from memviewer.store import open_run
from tests.support.cli import MEMVIEWER, environment, execute, memviewer, report, wait_until, write_script
from tests.support.journals import writers_of

BIN = os.path.dirname(sys.executable)
ON_PATH = {"PATH": BIN + os.pathsep + os.environ["PATH"]}

# A model with no optimizer, whose import of Dynamo would double the time of each test.
TRAIN = """
    import os, sys
    import torch

    def train():
        model, kept = torch.nn.Linear(8, 4096), []
        for _ in range(80):
            kept.append(model(torch.ones(8, 8)).detach())
            model(torch.ones(8)).sum().backward()
        print(len(kept), os.path.basename(os.getcwd()), sys.argv[1:])
        sys.exit(3)

    if __name__ == "__main__":
        train()
"""
HYDRA = """
    import hydra
    from train import train

    @hydra.main(version_base=None)
    def main(config):
        print(config)
        train()

    main()
"""
LAUNCHERS = {
    "python -u": "python -u train.py --fast",
    "torchrun": "-- torchrun --standalone --nproc-per-node 1 train.py",
    "accelerate": "accelerate launch --cpu train.py",
    "uv": f"uv run --offline --no-project --python {sys.executable} train.py",
    "a console script": "pytest -s -p no:terminal -p no:xdist -p no:pytest-qt test_train.py",
    "a shell script that changes folder": "job.sh --fast",
    "hydra": "python app.py +rate=0.1 hydra.job.chdir=True hydra.run.dir=outputs",
}


@pytest.mark.full
@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_real_launcher_gives_the_same_output_and_code_and_the_leak_below_it_is_found(tmp_path, name):
    write_script(tmp_path, TRAIN)
    write_script(tmp_path, HYDRA, "app.py")
    write_script(tmp_path, "from train import train\ndef test_it(): train()", "test_train.py")
    write_script(tmp_path, '#!/bin/sh\nmkdir -p work && cd work\npython ../train.py "$@"', "job.sh")
    words, how = LAUNCHERS[name].split(), {"cwd": tmp_path, "env": ON_PATH, "code": None}
    plain = execute(*["sh"] * words[0].endswith(".sh"), *(word for word in words if word != "--"), **how)
    recorded = memviewer("run", *words, **how)
    assert (recorded.stdout, recorded.returncode) == (plain.stdout, plain.returncode)
    assert "80 " in plain.stdout and plain.returncode
    document = report(tmp_path / "run.h5")
    (leak,) = (finding for finding in document["findings"] if finding["severity"] == "leak")
    assert (document["steps"], leak["holder"]) == (80, "train() local kept[*]")
    assert leak["bytes_per_step"] == pytest.approx(8 * 4096 * 4, rel=0.05)


def test_a_file_of_python_stays_a_script_whatever_its_name(tmp_path):
    write_script(tmp_path, "print('script')", "true")
    assert memviewer("run", "true", cwd=tmp_path).stdout == "script\n"
    command = memviewer("run", "--", "true", cwd=tmp_path)
    assert command.stdout == "" and "nothing was recorded" in command.stderr


def test_the_name_of_the_recording_takes_the_job_the_host_and_the_rank(tmp_path):
    write_script(tmp_path, "")
    env = {"SLURM_JOB_ID": 4711, "SLURM_PROCID": 2, "RANK": None}
    memviewer("run", "-o", "{job}/{host}-{rank}-{other}.h5", "train.py", cwd=tmp_path, env=env)
    assert os.listdir(tmp_path / "4711") == [f"{socket.gethostname().partition('.')[0]}-2-{{other}}.h5"]


ENDLESS = """
    import itertools, select, signal, sys, time
    from recorder import Recorder

    signal.signal(signal.SIGTERM, lambda *_: print("saving", flush=True))
    kept = []
    with Recorder() as recorder:
        for step in itertools.count():
            kept.append(bytearray({size}))
            recorder.step()
            if step == 100:
                print("ready", flush=True)
            if select.select([sys.stdin], [], [], 0.02)[0]:
                break
"""


def start(folder, *options, size=100_000):
    """The program runs until its input ends."""
    command = [*MEMVIEWER, "run", *options, write_script(folder, ENDLESS.format(size=size))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment(), start_new_session=True, **pipes)


@pytest.mark.full
def test_a_leak_is_told_once_while_the_program_runs_unless_that_is_turned_off(tmp_path):
    with (
        start(tmp_path / "silenced", "--no-warning") as silenced,
        start(tmp_path / "healthy", size=0) as healthy,
        start(tmp_path / "told") as told,
    ):
        warning = told.stderr.readline()
        assert told.poll() is None
        rests = [job.communicate(timeout=120)[1] for job in (told, silenced, healthy)]
    assert (
        warning.startswith("memviewer: a leak of 9") and "global kept[*]" in warning and "gone in" in warning
    )
    assert ["LEAK" in rest for rest in rests] == [True, True, False]
    assert not any("memviewer: " in rest for rest in rests)


@pytest.mark.full
def test_a_time_limit_that_ends_in_a_kill_of_everything_leaves_a_verdict_and_a_file_that_stands_alone(
    tmp_path,
):
    path, copy = tmp_path / "job.h5", tmp_path / "elsewhere" / "job.h5"
    with start(tmp_path, "-o", path, "--no-warning") as job:
        assert job.stdout.readline() == "ready\n"
        (writer,) = wait_until(lambda: writers_of(path))
        for number in (signal.SIGTERM, signal.SIGKILL):
            os.kill(writer.pid, number)
            os.killpg(job.pid, number)
            if number == signal.SIGTERM:
                assert next(line for line in job.stderr if line.startswith("LEAK"))
    copy.parent.mkdir()
    copy.write_bytes(path.read_bytes())
    assert report(copy)["verdict"] == report(path)["verdict"] == "leak"
    with open_run(copy) as run:
        assert run.processes()[0].steps > 100
