"""Neither end of a remote connection trusts the other."""

import io
import os
import sys
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memviewer.common.errors import MemviewerError
from memviewer.store import open_run
from memviewer.store.remote import messages
from memviewer.store.remote.server import serve
from memviewer.store.remote.ssh import split_source
from recorder.journal.framing import framed
from tests.support.synthetic import write_recording


def wire(*sent):
    stream = io.BytesIO()
    for message in sent:
        messages.send(stream, *(message if isinstance(message, tuple) else [message]))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("box:run.h5", ("box", "run.h5")),
        ("me@gpu-1.lab:/a:b/c.h5", ("me@gpu-1.lab", "/a:b/c.h5")),
        ("me@[::1]:", ("me@[::1]", ".")),
        ("./12:30.h5", None),
        ("run.h5", None),
    ],
)
def test_sources_are_split_as_scp_does(source, parts):
    assert split_source(source) == parts


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a b", "a;b", "`a`", "$(a)", "me@-x", "a\nb"])
def test_a_host_is_never_an_option_or_shell_text(host):
    with pytest.raises(MemviewerError, match="not the name of a host"):
        split_source(f"{host}:run.h5")


@given(st.data())
def test_a_damaged_message_is_never_taken_for_another(data):
    sent = bytearray(wire(({"live": True}, b"rows" * 20)))
    sent[data.draw(st.integers(0, len(sent) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises((messages.Garbled, EOFError)):
        messages.receive(io.BytesIO(sent[: data.draw(st.integers(0, 2 * len(sent)))]))


@pytest.mark.parametrize("body", [b"[" * 100_000, b"[]", b"{}\0" + zlib.compress(bytes(20 << 20))], ids=len)
def test_deep_nesting_and_bombs_are_refused(body):
    with pytest.raises(messages.Garbled):
        messages.receive(io.BytesIO(framed(body)))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(write_recording(tmp_path_factory.mktemp("served") / "run.h5", 10))


_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from([0, "steps", "\0"]),
    lambda inner: st.lists(inner, max_size=3),
)


@given(st.dictionaries(st.sampled_from(["open", "run", "read"]), _VALUES))
def test_the_server_answers_or_refuses_any_request(path, asked):
    answers = io.BytesIO()
    try:
        serve(io.BytesIO(wire({"open": path}, asked)), answers)
    except MemviewerError as error:
        assert "got something else" in str(error)
    assert b'"kind": "recording"' in answers.getvalue()


HELLO = {"version": 1, "columns": {"steps": [["step", "<i8"], ["novel", "<f8"]]}}
OPENED = {"runs": [{"name": "run.h5", "kind": "recording", "identity": "x"}]}
STATE = {"live": False, "lengths": {"steps": 1}, "warnings": []}


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """An `ssh` that connects to nothing and says what it is told to."""
    (tmp_path / "ssh").write_text(
        f"#!{sys.executable} -S\nimport os, sys\n"
        "os.write(1, open(sys.argv[0] + '.said', 'rb').read()); sys.stdin.buffer.read()"
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))

    def steps(*said):
        (tmp_path / "ssh.said").write_bytes(messages.GREETING + wire(*said))
        with open_run("box:run.h5") as run:
            return run.tables.read("steps")[["step", "rss"]].tolist()

    return steps


def test_a_server_with_other_columns_is_understood(scripted):
    assert scripted(HELLO, OPENED, STATE, ({}, b"\5" + bytes(15))) == [(5, -1)]


@pytest.mark.parametrize(
    "said",
    [
        [{"version": 2}],
        [{**HELLO, "columns": {"steps": [["step", "O"]]}}, OPENED, STATE, ({}, bytes(8))],
        [HELLO, {"runs": []}],
        [HELLO, OPENED, {**STATE, "lengths": {"steps": "many"}}],
        [HELLO, OPENED, STATE, ({}, bytes(32))],
    ],
)
def test_answers_that_make_no_sense_get_one_line(scripted, said):
    with pytest.raises(MemviewerError, match="box"):
        scripted(*said)
