import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from PySide6.QtGui import QImage

from tests.support.cli import ROOT, environment, execute, memviewer, python, refusal, wait_until

pytestmark = pytest.mark.full

NO_DISPLAY = {"QT_QPA_PLATFORM": None}


def test_a_screenshot_needs_no_display_and_overwrites_nothing(long_run, tmp_path):
    (picture := tmp_path / "out.png").write_text("earlier")
    done = memviewer(
        "open",
        long_run,
        "--view",
        "timeline",
        "--screenshot",
        picture,
        env={**NO_DISPLAY, "QT_SCALE_FACTOR": 2},
    )
    assert QImage(str(picture)).size().toTuple() == (2880, 1800)
    assert (tmp_path / "out.1.png").read_text() == "earlier" and len(done.stderr.splitlines()) == 1


def test_with_no_display_it_points_to_the_report(long_run):
    assert "no display" in (line := refusal("open", long_run, env=NO_DISPLAY)) and "memviewer report" in line


def test_a_missing_qt_library_is_named_with_the_remedy(long_run, tmp_path):
    (tmp_path / "libEGL.so.1").write_text("not a library")
    line = refusal("open", long_run, "--screenshot", tmp_path / "out.png", env={"LD_LIBRARY_PATH": tmp_path})
    assert "libEGL.so.1" in line and "apt-get install libegl1" in line


def test_a_source_that_cannot_be_read_is_refused_in_one_line(tmp_path):
    assert "missing.h5" in refusal("open", tmp_path / "missing.h5")
    assert "missing.h5" in refusal("open", tmp_path / "missing.h5", "--screenshot", tmp_path / "out.png")
    assert not list(tmp_path.iterdir())


def test_the_way_in_and_the_model_import_no_qt():
    modules = [
        f"memviewer.gui.model.{path.stem}" for path in (ROOT / "memviewer/gui/model").glob("[a-z]*.py")
    ]
    python(
        "-c", f"import sys, memviewer.gui.launch, {', '.join(modules)}; assert 'PySide6' not in sys.modules"
    )


@contextmanager
def virtual_display():
    read, write = os.pipe()
    command = ["Xvfb", "-displayfd", str(write), "-nolisten", "tcp", "-screen", "0", "1280x720x24"]
    with subprocess.Popen(command, pass_fds=[write], stderr=subprocess.DEVNULL) as server, open(read) as pipe:
        os.close(write)
        try:
            yield f":{pipe.readline().strip()}"
        finally:
            server.terminate()


@pytest.mark.full
def test_the_installed_program_answers_real_input_on_a_real_display(leaky, tmp_path):
    program = shutil.which("memviewer", path=os.path.dirname(sys.executable))
    settings = tmp_path / "memviewer" / "memviewer.conf"
    with virtual_display() as display:
        env = {"DISPLAY": display, "QT_QPA_PLATFORM": None, "XDG_CONFIG_HOME": tmp_path}

        def xdotool(*words):
            return execute("xdotool", *words, env=env).stdout

        def start():
            command = [program, "open", leaky.path]
            return subprocess.Popen(
                command, env=environment(**env), cwd=tmp_path, stderr=subprocess.PIPE, text=True
            )

        with start() as shown:
            try:
                window = xdotool("search", "--sync", "--onlyvisible", "--name", "run.h5").split()[0]
                xdotool(
                    "windowfocus",
                    "--sync",
                    window,
                    "mousemove",
                    800,
                    150,
                    "click",
                    4,
                    "click",
                    1,
                    "key",
                    "3",
                    "w",
                    "p",
                )
                xdotool("key", "question")
                keys = xdotool("search", "--sync", "--onlyvisible", "--name", "^Keys$").split()[0]
                xdotool("windowfocus", "--sync", keys, "key", "Escape")
                wait_until(
                    lambda: (
                        execute(
                            "xdotool", "search", "--onlyvisible", "--name", "^Keys$", env=env, code=None
                        ).returncode
                    )
                )
                xdotool("windowfocus", "--sync", window, "key", "ctrl+q")
                assert shown.communicate(timeout=120)[1] == "" and shown.returncode == 0
            finally:
                shown.kill()
        assert str(leaky.path) in settings.read_text()
        with start() as shown:
            xdotool("search", "--sync", "--onlyvisible", "--name", "run.h5")
            shown.send_signal(signal.SIGINT)
            assert shown.communicate(timeout=120)[1] == "" and shown.returncode == 130
    assert "cannot be reached" in refusal("open", leaky.path, env=env)
