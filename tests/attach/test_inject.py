import os
import shutil
import signal
import sys
import sysconfig

import psutil
import pytest

from memviewer.attach.injectors import explain_gdb
from memviewer.store import open_run
from memviewer.store.control import can_sample, is_waiting
from tests.support.cli import memviewer, python, refusal, report, wait_until
from tests.support.targets import STRESS, attach_repeatedly, attached, running

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gdb"), reason="needs gdb"),
]

LEAKING = """
    import importlib.util, torch

    def traces():
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
        patched = [dict(vars(torch.autograd)), vars(torch.nn.Module)["_call_impl"]]
        return len(hooks), patched, dict(os.environ), list(sys.meta_path), sorted(globals())

    def train(goes_on):
        torch.manual_seed(0)
        model, history = torch.nn.Linear(32, 32), []
        optimizer = torch.optim.Adam(model.parameters())
        while goes_on(len(history)):
            output = model(torch.randn(64, 32))
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
            history.append(output.detach())
        return len(history), model.weight.tolist(), torch.rand(1).item()

    def main():
        assert not importlib.util.find_spec("memviewer")
        train(lambda steps: steps < 2)
        before = traces()
        ready()
        watched = train(lambda steps: time.sleep(0.005) or wanted())
        assert traces() == before
        print(watched == train(lambda steps: steps < watched[0]))

    main()
"""
IDLE = "ready()\nwhile wanted(): time.sleep(0.01)\nprint(hasattr(sys, '_memviewer_session'))"
ASLEEP = "ready()\nos.read(0, 1)\nprint('woke', flush=True)\nwhile wanted(): time.sleep(0.01)\n"


def steps_in(path):
    with open_run(path) as run:
        return max((process.steps for process in run.processes()), default=0)


def test_a_leak_is_named_twice_over_and_the_program_ends_as_an_untouched_one(tmp_path):
    # Without `site`, the environment has torch and no memviewer.
    packages = tmp_path / "site-packages"
    packages.mkdir()
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if entry.name not in ("memviewer", "recorder"):
            (packages / entry.name).symlink_to(entry.path)
    with running(tmp_path, LEAKING, (sys.executable, "-S"), {"PYTHONPATH": packages}) as target:
        for name in ("first.h5", "second.h5"):
            with attached(target, "--inject", "-o", name) as attach:
                attach.wait_for("recording process")
                wait_until(lambda name=name: steps_in(tmp_path / name) > 100)
                attach.detach()
            found = report(tmp_path / name)
            (leak,) = (finding for finding in found["findings"] if finding["severity"] == "leak")
            assert "local history[*]" in leak["holder"] and leak["holder"] in attach.said
            assert [process["pid"] for process in found["processes"]] == [target.pid]
            assert "left running" in attach.said
        assert target.finish() == "True\n"


def test_a_full_buffer_and_the_programs_own_optimizer_hooks_are_no_trouble(tmp_path):
    text = """
        import collections, torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        ring, turn = [torch.ones(20_000) for _ in range(500)], 0
        for _ in range(2):
            register_optimizer_step_post_hook(lambda *_: time.sleep(0.005))
        ready()
        while wanted():
            ring[(turn := turn + 1) % 500] = torch.ones(20_000)
            time.sleep(0.002)  # The recorder joins torch's hooks only between steps.
            optimizer.step()
    """
    with running(tmp_path, text) as target:
        with attached(target, "--inject") as attach:
            attach.wait_for("recording process")
            wait_until(lambda: steps_in(tmp_path / "run.h5") > 100)
            attach.detach()
        target.finish()
    assert "No leak found" in attach.said
    with open_run(tmp_path / "run.h5") as run:
        sizes = run.series("steps", "tensor_bytes", 0).high
        if len(run.table("gaps")) == 0:  # Without the hook they are unknown.
            assert len(sizes) > 90 and 38e6 < sizes.min() <= sorted(sizes)[len(sizes) // 4] < 44e6
        assert not any(run.text(path).startswith("enter()") for path in run.table("holders")["path"])


@pytest.mark.parametrize("kind", STRESS)
def test_attaching_again_and_again_changes_no_result(tmp_path, kind):
    assert attach_repeatedly(tmp_path, kind, 2) > 0


def test_a_sleeping_target_shows_as_waiting_until_it_wakes(tmp_path):
    with running(tmp_path, ASLEEP) as target, attached(target, "--inject") as attach:
        attach.wait_for("waiting: ")
        with open_run(tmp_path / "run.h5") as run:
            wait_until(lambda: (run.refresh(), is_waiting(run))[1])
            assert not can_sample(run)
            target.tell()
            wait_until(lambda: (run.refresh(), can_sample(run))[1])
            assert not is_waiting(run)
        assert target.finish() == "woke\n"
        assert attach.process.wait(60) == 0
    assert report(tmp_path / "run.h5")["ended"] == "exit"


def test_an_attach_that_is_called_off_does_nothing_when_the_target_wakes(tmp_path):
    with running(tmp_path, ASLEEP + "print([m for m in sys.modules if m[:10] == '_memviewer'])") as target:
        with attached(target, "--inject") as attach:
            attach.wait_for("waiting: ")
            attach.detach()
        assert "outside only" in attach.said
        target.tell()
        assert target.process.stdout.readline() == "woke\n"
        assert target.finish() == "[]\n"


def test_the_recorder_leaves_when_the_viewer_is_killed(tmp_path):
    with running(tmp_path, IDLE) as target, attached(target, "--inject") as attach:
        attach.wait_for("recording process")
        attach.process.kill()
        wait_until(lambda: psutil.Process(target.pid).num_threads() == 1)
        wait_until(lambda: not (tmp_path / "run.h5.journal").exists())
        assert target.finish() == "False\n"


def test_a_recorder_that_cannot_start_says_why_and_the_target_runs_on(tmp_path):
    with running(tmp_path, "sys.modules['json'] = None\n" + IDLE) as target:
        line = refusal("attach", target.pid, "--inject", "--no-window", cwd=tmp_path)
        assert "could not start" in line and "json" in line
        assert target.finish() == "False\n"


def test_each_obstacle_is_named_with_its_remedy_and_the_target_runs_on(tmp_path):
    def refused(pid, **how):
        return refusal("attach", pid, "--inject", "--no-window", cwd=tmp_path, **how)

    with running(tmp_path, IDLE) as target:
        without_tools = {"PATH": tmp_path, "PYTHON_DISABLE_REMOTE_DEBUG": 1}
        assert "apt-get install gdb" in refused(target.pid, env=without_tools)
        os.kill(target.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(target.pid).status() == psutil.STATUS_STOPPED)
        line = refused(target.pid)
        os.kill(target.pid, signal.SIGCONT)
        assert "kill -CONT" in line
        assert target.finish() == "False\n"
    assert "there is no process" in refused(target.pid)
    with running(tmp_path, "", ("sh", "-c", "echo ready; read line; exit 0")) as shell:
        assert "is not Python" in refused(shell.pid)
        shell.finish()
    assert sys.version_info >= (3, 14) or not list(tmp_path.glob("run.h5*"))


def test_a_denied_trace_is_explained():
    assert "ptrace_scope=0" in explain_gdb(
        7, "script:2: Error in sourced command file:\nptrace: Operation not permitted.\n"
    )


@pytest.mark.skipif(not shutil.which("python3.14"), reason="needs python3.14")
def test_python_3_14_is_entered_without_gdb(tmp_path):
    if python("-c", "import os; os.execlp('python3.14', 'python3.14', '-V')", code=None).returncode:
        pytest.skip("python3.14 does not start")
    with running(tmp_path, IDLE, ("python3.14",)) as target:
        words = ("attach", target.pid, "--inject", "--no-window", "--duration", 0.1)
        done = memviewer(*words, cwd=tmp_path, env={"PATH": tmp_path, "TMPDIR": tmp_path})
        assert "recording process" in done.stderr
        assert target.finish() == "False\n"
    assert not list(tmp_path.glob("memviewer-*"))
