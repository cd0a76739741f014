"""A made-up secret is planted in each place that a recording takes text from, and none gets out."""

import json
import signal
from pathlib import Path

import h5py
import pytest

from memviewer.store.local.recording import recover
from recorder.storage import rows
from tests.reports.test_sharing import everything_shared
from tests.support.cli import Recording, python, record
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
