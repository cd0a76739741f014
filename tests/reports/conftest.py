"""Real recordings of one program, before and after its leak was fixed."""

import json
from types import SimpleNamespace

import pytest

from memviewer.commands.main import main
from tests.support.cli import record

HOSTILE = "<img src=x>[red]\x1b[31m"
SECRET_VALUE = 1234567.875
BYTES_PER_STEP = 64 * 1024 * 4

LEAKY = f"""
    import torch
    from recorder import Recorder

    torch.manual_seed(0)
    model = torch.nn.Linear(32, 1024)
    optimizer = torch.optim.Adam(model.parameters())
    secret = torch.full((256,), 1234500.0) + 67.875
    history = {{{HOSTILE!r}: []}}
    with Recorder() as recorder:
        for step in range(80):
            output = model(torch.randn(64, 32))  # confidential remark
            optimizer.zero_grad()
            output.pow(2).mean().backward()
            optimizer.step()
            history[{HOSTILE!r}].append(output.detach())
            with recorder.phase("=cmd()"):
                recorder.step(**{{"loss": step / 2, "@sum": 1}})
"""
FIXED = LEAKY.replace(
    "import torch", "import torch\n    # Two lines that shift\n    # all the others."
).replace("append(output.detach())", "append(output.mean().item())")


@pytest.fixture(scope="session")
def leaky(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaky") / "home" / "alice" / "secret project"
    return record(
        folder, LEAKY, "--data=patient-list-7", env={"WANDB_API_KEY": "key-4f9c1e77", "LOCAL_RANK": "0"}
    )


@pytest.fixture(scope="session")
def fixed(tmp_path_factory):
    return record(tmp_path_factory.mktemp("fixed"), FIXED)


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    text = "from recorder import Recorder\nrecorder = Recorder().start()\nrecorder.step()\nrecorder.step()"
    return record(tmp_path_factory.mktemp("short"), text)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Calls the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def call(*words, code=0):
        returned = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == code, out + err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in words and out else None)

    return call
