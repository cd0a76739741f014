import re

import pytest

from tests.support.cli import python, write_script

pytestmark = pytest.mark.full

TESTS = """
    import pytest
    import recorder
    import torch

    def train(steps, keep):
        model = torch.nn.Linear(32, 1024)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        history, wanted = [], []
        for _ in range(steps):
            output = model(torch.randn(64, 32))
            output.mean().backward()
            optimizer.step()
            if keep:
                (history if keep == "history" else wanted).append(output.detach())

    @pytest.mark.no_leaks
    def test_healthy():
        assert recorder.MINE
        train(80, None)

    @pytest.mark.no_leaks
    def test_leaking():
        train(80, "history")

    @pytest.mark.no_leaks
    def test_ignored():
        train(80, "wanted")

    @pytest.mark.no_leaks
    def test_short():
        train(2, None)

    @pytest.mark.no_leaks
    def test_failing():
        raise KeyError("its own fault")

    def test_unmarked():
        train(80, "history")
"""
PYTEST = (
    "-m",
    "pytest",
    "--strict-markers",
    "-W",
    "error",
    "-rA",
    "-p",
    "no:pytest-qt",
    "-p",
    "no:hypothesispytest",
)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_script(folder, TESTS, "test_loops.py")
    write_script(folder, "MINE = True", "recorder.py")
    write_script(folder, '[tool.memviewer]\nignore-holders = ["wanted"]', "pyproject.toml")
    return python(*PYTEST, cwd=folder, env={"TMPDIR": folder}, code=1).stdout


def test_only_the_tests_that_leak_or_cannot_be_judged_fail(output):
    passed = re.findall(r"^PASSED \S+::test_(\w+)", output, re.M)
    assert passed == ["healthy", "ignored", "unmarked"] and "3 failed, 3 passed" in output
    assert "KeyError: 'its own fault'" in output and "2 steps cannot tell a leak" in output


def test_the_failure_names_the_holder_and_the_line(output):
    assert re.search(r"held by +train\(\) local history\[\*\]", output)
    assert re.search(r"made at +test_loops.py:10  output = model", output)


def test_a_run_without_the_marker_loads_next_to_nothing(tmp_path):
    test = """
        import sys

        def test_modules():
            ours = {name for name in sys.modules if name.partition(".")[0] in ("memviewer", "recorder")}
            assert ours == {"memviewer", "memviewer.pytest_plugin"} | {
                "memviewer.common", "memviewer.common.errors", "memviewer.common.version"
            }
            assert not {"h5py", "torch", "_memviewer_recorder"} & set(sys.modules)
    """
    python(*PYTEST, write_script(tmp_path, test, "test_plain.py"), cwd=tmp_path)
