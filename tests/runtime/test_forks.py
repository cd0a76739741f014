"""A fork warns of threads only if the program has them, and the recording goes on after it."""

import pytest

from memviewer.store import open_run
from tests.support.cli import python, record

pytestmark = [pytest.mark.full, pytest.mark.brief]

FORKS = """
    import multiprocessing, os, threading, warnings

    def leave(pid):
        if pid == 0:
            os._exit(0)
        os.waitpid(pid, 0)

    def by_multiprocessing():
        worker = multiprocessing.get_context("fork").Process(target=lambda: leave(os.fork()))
        worker.start()
        worker.join()

    def warnings_of(fork):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for _ in range(20):
                fork()
        return [(one.category.__name__, os.path.basename(one.filename), one.lineno) for one in seen]

    ways = [lambda: leave(os.fork()), lambda: leave(os.forkpty()[0]), by_multiprocessing]
    print("alone", [warnings_of(fork) for fork in ways])
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    print("with a thread", [warnings_of(fork) for fork in ways])
"""


def test_the_warnings_are_those_of_the_plain_run(tmp_path):
    recorded = record(tmp_path, FORKS).done.stdout
    assert recorded == python("train.py", cwd=tmp_path).stdout
    assert recorded.startswith("alone [[], [], []]\n")


def test_the_timer_goes_on_in_a_program_that_forks_all_the_time(tmp_path):
    program = """
        import os, sys

        kept = [bytes(100_000)]
        while sys._memviewer_session._samples < 3:
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
    """
    with open_run(record(tmp_path, program).path) as run:
        assert "timer" in {run.text(trigger) for trigger in run.table("samples", 0)["trigger"]}
