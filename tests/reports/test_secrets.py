"""A made-up secret is planted in each place that a recording takes text from, and none gets out."""

import json
import signal
import sys
from pathlib import Path

import h5py
import pytest

from memviewer.store.local.recording import recover
from recorder.storage import rows
from tests.reports.test_sharing import everything_shared
from tests.support.cli import Recording, memviewer, python, record
from tests.support.synthetic import Synthetic

SECRETS = {
    "flag": "flagS3cret",
    "joined": "joinedsecret",
    "override": "overrid3n",
    "variable": "fr0m-the-environment",
    "key": "hf_" + "QwErTyUiOpAsDfGhJkLzXcVbNmQwErTyUi",
    "line": "nearTheLine",
    "url": "urlpassword",
    "label": "0123456789abcdef" * 2 + "01234567",
    "phase": "sk-" + "a1B2c3D4e5F6g7H8i9J0k1L2",
    "metric": "ghp_" + "z9Y8x7W6v5U4t3S2r1Q0p9O8",
}
ARGUMENTS = ["--token", "{flag}", "--api-key={joined}", "db.password={override}", "--max_tokens", "512"]
PROGRAM = """
    import os, sys, torch
    from recorder import Recorder

    recorder = Recorder().start()
    cache = {{"{key}": []}}
    for step in range(70):
        API_KEY = "{line}"
        tokenizer = key = torch.ones(1 << 16)
        cache["{key}"].append(tokenizer)
        with recorder.phase("{phase}"):
            recorder.step(**{{"{metric}": 1}})
    recorder.snapshot("with {label}")
    raise OSError(f"postgres://bob:{url}@db refused {{sys.argv[2]}} and {{os.environ['SERVICE_TOKEN']}}")
"""
READABLE = ("--max_tokens 512", "tokenizer = key = torch.ones(1 << 16)", "postgres://bob:***@db refused")


def found_in(text):
    return [place for place, secret in SECRETS.items() if secret in text]


def stored_text(path):
    with h5py.File(path) as file:
        return file["text_bytes"][:].tobytes().decode()


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    arguments = [word.format(**SECRETS) for word in ARGUMENTS]
    how = {"env": {"SERVICE_TOKEN": SECRETS["variable"]}, "code": 1}
    return record(tmp_path_factory.mktemp("planted"), PROGRAM.format(**SECRETS), *arguments, **how)


def test_the_file_holds_none(planted):
    text = stored_text(planted.path)
    assert found_in(text) == [] and all(part in text for part in READABLE)
    assert planted.leaks[0]["holder"].startswith("global cache['***")


@pytest.mark.parametrize("options", [[], ["--anonymize"]])
def test_no_page_json_or_export_holds_one(cli, planted, options):
    assert found_in(everything_shared(cli, planted, *options)) == []


def test_the_journals_that_a_kill_leaves_hold_none(tmp_path):
    program = """if True:
        import os, sys
        from recorder import Recorder
        from tests.support.journals import signal_writer
        recorder = Recorder().start()
        signal_writer(recorder.path, 9)
        recorder.snapshot("with {label}")
        with recorder.phase("{phase}"):
            recorder.step(**{{"{metric}": 1}})
        os.kill(os.getpid(), 9)
    """.format(**SECRETS)
    arguments = [word.format(**SECRETS) for word in ARGUMENTS]
    env = {"PYTHONPATH": Path(__file__).parents[2]}
    python("-c", program, *arguments, cwd=tmp_path, env=env, code=-signal.SIGKILL)
    left = "".join(path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file())
    assert found_in(left) == [] and "--max_tokens 512" in left


@pytest.fixture(params=[True, False], ids=["finished", "killed"])
def older(request, tmp_path, monkeypatch):
    """As a version that masked nothing wrote it."""
    with monkeypatch.context() as patch, Synthetic(tmp_path / "old.h5", request.param) as made:
        patch.setattr(rows, "masked", str)
        made.add_process(0)
        made.add_steps(1, 20)
        command = " ".join(["train.py", *ARGUMENTS]).format(**SECRETS)
        made.batch.add("info", [{"process": -1, "key": "command", "value": command}])
        made.batch.add("holders", [{"process": 0, "path": "global cache['{key}']".format(**SECRETS)}])
        made.batch.add(
            "sources", [{"file": "a.py", "line": 1, "text": 'API_KEY = "{line}"'.format(**SECRETS)}]
        )
        detail = "OSError: redis://:{url}@db".format(**SECRETS)
        made.batch.add("endings", [{"process": 0, "how": "exception", "detail": detail}])
    return Recording(tmp_path / "old.h5", None, None)


def test_what_is_made_from_an_older_file_holds_none(cli, older):
    text = everything_shared(cli, older)
    assert found_in(text) == [] and "--max_tokens 512" in text


@pytest.mark.parametrize("older", [False], indirect=True)
def test_recovering_an_older_file_masks_it(older):
    assert len(found_in(older.path.read_text("latin-1"))) == 6
    recover(str(older.path))
    assert found_in(text := stored_text(older.path)) == [] and "--max_tokens 512" in text


def test_an_imported_snapshot_is_masked(cli):
    frames = [{"filename": "train.py", "line": 1, "name": "load {key}".format(**SECRETS)}]
    block = {"address": 0, "size": 512, "requested_size": 512, "state": "active_allocated", "frames": frames}
    segment = {"device": 0, "address": 0, "total_size": 512, "stream": 0, "segment_type": "small"}
    Path("in.json").write_text(
        json.dumps({"segments": [{**segment, "blocks": [block]}], "device_traces": [[]]})
    )
    cli("export", "in.json", "--format", "torch-snapshot", "-o", "out.pickle")
    assert found_in(text := Path("out.pickle").read_text("latin-1")) == [] and "load ***" in text


IN_THE_SOURCE = '''
    """A docstring with SECRET-docstring."""
    import torch
    from recorder import Recorder

    def connect(*words): pass
    cfg, history, recorder = {}, {"outputs": []}, Recorder().start()
    for step in range(70):
        password = cfg.get("password", "SECRET-default")
        user, passwd = "bob", 'SECRET-pair'
        API_KEYS = [b"SECRET-list", f"SECRET-formatted-{step}", """SECRET-first
        SECRET-second"""]
        history["outputs"].append(torch.ones(1 << 16, device="cpu") * len("SECRET-here"))  # SECRET-comment
        connect("bob", "SECRET-\\"positional", cfg.get("outputs"), {"SECRET-key": 1}["SECRET-key"])
        recorder.step()
'''
STORED_LINE = 'history["outputs"].append(torch.ones(1 << 16, device="cpu") * len("***"))'


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    return record(tmp_path_factory.mktemp("unnamed"), IN_THE_SOURCE)


def test_no_string_or_comment_of_the_source_is_stored_but_a_holders_key(unnamed):
    text = stored_text(unnamed.path)
    assert "SECRET" not in text and STORED_LINE in text
    assert 'connect("***", "***", cfg.get("***"), {"***": 1}["***"])' in text


def test_only_the_terminal_shows_the_real_line_and_only_while_the_file_is_unchanged(cli, unnamed):
    assert "SECRET-here" in unnamed.done.stderr
    assert unnamed.leaks[0]["sites"][0]["source"].strip() == STORED_LINE
    cli("report", unnamed.path, "--html", "page.html")
    shared = [cli("report", unnamed.path, form).out for form in ("--json", "--markdown")]
    assert "SECRET" not in "".join([*shared, Path("page.html").read_text()])
    unnamed.script.write_text(unnamed.script.read_text().replace("SECRET-here", "SECRET-edit"))
    assert STORED_LINE in cli("report", unnamed.path).out


def test_source_on_the_command_line_is_source_too(tmp_path):
    memviewer("run", "--", sys.executable, "-u", "-c", "print('bob', 'SECRET')", cwd=tmp_path)
    text = stored_text(tmp_path / "run.h5")
    assert "SECRET" not in text and 'print("***", "***")' in text


PRINTS_VALUES = """
    import numpy, torch
    from recorder import Recorder
    from recorder.probes.base import Probe

    weights = torch.full((4, 4), 0.3125 * 3)

    class Rows(torch.utils.data.Dataset):
        __len__ = lambda self: 1

        def __getitem__(self, index):
            names = numpy.array(["ali" + "ce", "SECRET"])
            whole = (weights * 8000).long().tolist()
            raise ValueError(f"bad row {names} {weights[0, 0].item()} {whole}\\n{weights}")

    class Failing(Probe):
        name = "failing"

        def on_sample(self, sample):
            torch._C._storage_Use_Count(weights)

    import sys
    sys._memviewer_session.add_probes([Failing])
    Recorder().start().snapshot()
    next(iter(torch.utils.data.DataLoader(Rows(), num_workers=1)))
"""


@pytest.mark.full
def test_no_exception_brings_values_into_the_file(tmp_path):
    recording = record(tmp_path, PRINTS_VALUES, code=1)
    text = stored_text(recording.path)
    assert all(value in recording.done.stderr for value in ("0.9375", "7500", "alice"))
    assert not [value for value in ("0.9375", "7500,", "alice", "SECRET") if value in text]
    assert "ValueError: bad row ***" in text
    assert "failing" in [gap["probe"] for gap in recording.report["gaps"]]


def test_anonymizing_an_older_file_drops_the_message_of_a_failed_probe(cli, tmp_path):
    with Synthetic(tmp_path / "old.h5", True) as made:
        made.add_process(0)
        made.add_steps(1, 20)
        reason = "TypeError: incompatible arguments. Invoked with: tensor([[0.9375, 0.9375]])"
        made.batch.add("gaps", [{"process": 0, "probe": "holders", "reason": reason}])
    text = everything_shared(cli, Recording(tmp_path / "old.h5", None, None), "--anonymize")
    assert "TypeError" in text and "0.9375" not in text
