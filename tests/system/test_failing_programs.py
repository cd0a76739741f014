"""Real programs that fail, and what their recordings say about it."""

import json

import pytest

from recorder.system.endings import ending
from tests.support.cli import memviewer, python, record, report, write_script

pytestmark = pytest.mark.full

CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def ooms(findings):
    return [finding for finding in findings if finding["kind"] == "oom"]


def failing_lines(finding):
    return [site["line"] for site in finding["sites"] if site["role"] == "failed"]


@pytest.mark.parametrize("text", ["def broken(:", "if True:\nx = 1", "x = 1\0"])
def test_a_script_that_does_not_compile_ends_with_an_exception(tmp_path, text):
    if python(write_script(tmp_path, text, "plain.py"), code=None).returncode == 0:
        pytest.skip("this Python runs the script, as older ones do with a null byte")
    recording = record(tmp_path, text, code=1)
    assert recording.report["ended"] == "exception" and "ran to its end" not in recording.done.stderr


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("raise SystemExit('no data')", 1),
        ("import os; os._exit(3)", 3),
        ("import atexit, os, sys; atexit.register(os._exit, 4)", 4),
        ("raise SystemExit(0)", 0),
    ],
)
def test_an_exit_code_is_reported(tmp_path, text, code):
    recording = record(tmp_path, text, code=code)
    assert [finding["kind"] for finding in recording.findings] == ["exit"] * bool(code)
    assert (f"exited with code {code}" in recording.done.stderr) == bool(code)
    assert ("ran to its end" in recording.done.stderr) != bool(code)


def test_a_missing_module_is_reported(tmp_path):
    assert "exited with code 1" in memviewer("run", "-m", "no_such_trainer", cwd=tmp_path, code=1).stderr


def test_a_memory_error_behind_another_exception_is_found_with_its_line(tmp_path):
    script = f"""
        def step():
            try:
                raise RuntimeError({CUBLAS!r})
            finally:
                print("cleaned up")
        try:
            step()
        except RuntimeError as error:
            raise ValueError("training failed") from error
    """
    recording = record(tmp_path, script, code=1)
    (finding,) = ooms(recording.findings)
    assert recording.report["ended"] == "oom" and "cuBLAS" in finding["summary"]
    assert failing_lines(finding) == [recording.line("raise RuntimeError")]
    assert "memviewer run" not in recording.done.stderr
    (anonymous,) = ooms(report(recording.path, "--anonymize")["findings"])
    assert anonymous["fix"] == finding["fix"]


def test_a_request_beyond_the_machine_in_a_worker_is_one_finding_with_the_workers_line(tmp_path):
    script = """
        import torch
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return torch.empty(1 << 50, dtype=torch.uint8)
        list(torch.utils.data.DataLoader(Data(), num_workers=1))
    """
    recording = record(tmp_path, script, code=1)
    (finding,) = ooms(recording.findings)
    assert (finding["bytes"], failing_lines(finding)) == (1 << 50, [recording.line("torch.empty")])
    assert "one request is the cause" in finding["summary"]
    told = json.loads(memviewer("explain", "-", "--json", input=recording.done.stderr).stdout)
    assert (told["source"], told["requested_bytes"], told["cause"]) == ("cpu", 1 << 50, "request")


def test_a_worker_that_is_killed_is_only_probably_memory(tmp_path):
    script = """
        import os, torch
        class Data(torch.utils.data.IterableDataset):
            def __iter__(self):
                os.kill(os.getpid(), 9)
        list(torch.utils.data.DataLoader(Data(), num_workers=1))
    """
    recording = record(tmp_path, script, code=1)
    (finding,) = recording.findings[:1]
    assert recording.report["ended"] == "exception" and "probably" in finding["summary"].lower()
    assert [other for other in recording.findings if other["kind"] in ("oom", "killed")] == [finding]


def chained(outer, inner, shown=True):
    outer.__context__, outer.__suppress_context__ = inner, not shown
    return outer


class Exhausted(MemoryError):
    pass


@pytest.mark.parametrize(
    ("error", "how"),
    [
        (Exhausted("no room for the index"), "oom"),
        (OSError(12, "Nicht genügend Hauptspeicher verfügbar"), "oom"),
        (RuntimeError("a long traceback\n" * 1000 + CUBLAS), "oom"),
        (chained(KeyError("batch"), MemoryError()), "oom"),
        (chained(SystemExit(1), MemoryError()), "oom"),
        (chained(SystemExit(0), MemoryError()), "exit"),
        (chained(KeyError("batch"), MemoryError(), shown=False), "exception"),
        (chained(KeyboardInterrupt(), MemoryError()), "exception"),
        (RuntimeError("not enough memory slots in the replay buffer"), "exception"),
        (RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 8"), "exception"),
        (SystemExit(2), "exit"),
    ],
)
def test_how_an_exception_ends_a_process(error, how):
    row = ending(error)
    assert row["how"] == how and len(row.get("detail", "")) < 4100


def test_exceptions_that_refer_to_each_other_end_the_search():
    first = ValueError()
    assert ending(chained(first, chained(KeyError(), first)))["how"] == "exception"
