import json
import math
import os
import signal
import struct
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memviewer.store.core.run import Run
from recorder.format import Frame
from recorder.journal import Journal, appending, framing
from recorder.storage.replay import Replay
from tests.support.cli import python

STACK = (Frame("model.py", 3, "forward", True), Frame("torch/nn.py", 9, "call", False))


def read(spool):
    return Run(Replay(None, [str(spool)]), "journal")


@pytest.fixture
def journal(tmp_path):
    journal = Journal(str(tmp_path), pytest.fail)
    yield journal
    journal.close()


def test_rows_keep_their_values_and_their_order_in_all_three_forms(journal, tmp_path):
    packed = journal.packer("stack_samples", ["step", "count"], stack=STACK)
    packed(1, 10)
    journal.write({"stack_samples": [{"step": np.int64(2), "stack": STACK[1:], "time": np.float32(0.5)}]})
    journal.bulk("stack_samples", ["step", "stack"], struct.pack("<qIqI", 3, 1, 4, 0), [(), STACK], count=5)
    packed(5, None)
    journal.write({"sources": [{"file": "naïve \udcff.py", "line": 1, "text": "a\0b"}]})
    run = read(tmp_path)
    rows = run.table("stack_samples", 0)
    assert rows[["step", "count"]].tolist() == [(1, 10), (2, -1), (3, 5), (4, 5), (5, -1)]
    assert [run.stack(stack) for stack in rows["stack"]] == [STACK, STACK[1:], STACK, (), STACK]
    assert rows["time"][1] == 0.5 and math.isnan(rows["time"][0])
    assert run.source("naïve ?.py") == {1: "a\0b"}


def test_a_number_that_does_not_fit_is_unknown_and_not_wrong(journal, tmp_path):
    journal.packer("steps", ["step", "rss", "heap_bytes", "data_bytes"])(1, 1 << 70, math.nan, 5.0)
    assert read(tmp_path).table("steps")[["step", "rss", "heap_bytes", "data_bytes"]].tolist() == [
        (1, -1, -1, 5)
    ]


def test_mistakes_never_raise_and_warn_once(tmp_path):
    warnings = []
    journal = Journal(str(tmp_path), warnings.append)
    journal.write({"no such table": [{}]})
    journal.write({"steps": [{"step": 1}, {"rss": object()}]})
    journal.packer("steps", ["no such column"])(1)
    journal.write({"steps": [{"step": 2}]})
    journal.close()
    journal.write({"steps": [{"step": 3}]})
    assert len(warnings) == 1
    assert read(tmp_path).table("steps")["step"].tolist() == [2]


def test_threads_and_signal_handlers_may_write_across_segments(journal, tmp_path, monkeypatch):
    monkeypatch.setattr(appending, "SEGMENT_BYTES", 2000)
    interrupted = []

    def count(name):
        add = journal.packer("metrics", ["step"], name=name)
        for step in range(5000):
            add(step)

    def interrupt(*_):
        interrupted.append(None)
        journal.write({"metrics": [{"name": "handler"}]})

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
    threads = [threading.Thread(target=count, args=[name]) for name in "ab"]
    try:
        for thread in threads:
            thread.start()
        count("c")
        for thread in threads:
            thread.join()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    run = read(tmp_path)
    rows = run.table("metrics")
    names = np.array([run.text(name) for name in rows["name"]])
    assert all(rows["step"][names == name].tolist() == list(range(5000)) for name in "abc")
    assert (names == "handler").sum() == len(interrupted)
    assert not len(run.table("gaps"))


def test_a_forked_child_writes_nothing_and_closed_descriptors_harm_no_file(tmp_path):
    program = """if True:
        import os, sys
        from recorder.journal import Journal
        journal = Journal(".", print)
        add = journal.packer("steps", ["step"])
        add(1)
        if not os.fork():
            journal.forget()
            add(-5)
            sys.exit()
        os.wait()
        os.closerange(3, 1024)
        with open("mine", "w"):
            add(2)
    """
    assert python("-c", program, cwd=tmp_path).stdout == ""
    assert read(tmp_path).table("steps")["step"].tolist() == [1, 2]
    assert (tmp_path / "mine").read_text() == ""


@pytest.fixture(scope="module")
def segment(tmp_path_factory):
    journal = Journal(str(folder := tmp_path_factory.mktemp("whole")), pytest.fail)
    add = journal.packer("steps", ["step", "rss"])
    for step in range(1, 21):
        add(step, step * 7) if step % 3 else journal.write({"steps": [{"step": step, "rss": step * 7}]})
    journal.close()
    (path,) = folder.iterdir()
    return path, path.read_bytes()


def read_steps(path, data):
    path.write_bytes(data)
    run = read(path.parent)
    rows = run.table("steps")[["step", "rss"]].tolist()
    assert rows == [(step, step * 7) for step in range(1, len(rows) + 1)]
    return len(rows), [run.text(reason) for reason in run.table("gaps")["reason"]]


@given(st.data())
def test_a_journal_cut_anywhere_gives_the_rows_before(segment, data):
    path, whole = segment
    count, gaps = read_steps(path, whole[: data.draw(st.integers(0, len(whole) - 1))])
    assert count < 20 and gaps == []


@given(st.data())
def test_a_damaged_journal_gives_the_rows_before_and_a_gap(segment, data):
    path, whole = segment
    damaged = bytearray(whole)
    place = data.draw(st.integers(0, len(whole) - 100))
    damaged[place] ^= data.draw(st.integers(1, 255))
    count, gaps = read_steps(path, damaged)
    assert count < 20 and gaps == ["a part of its journal is damaged or missing"]


_WORDS = st.sampled_from(
    ["tables", "steps", "stacks", "stack", "table", "columns", "codes", "fixed", "tag", "q"]
)
_JSON = st.recursive(
    st.none() | st.integers() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=5),
)


@given(st.sampled_from([1, 2, 3, 16, 99]), _JSON, st.binary(max_size=9))
def test_nonsense_with_a_good_checksum_costs_no_other_row(segment, tag, content, tail):
    path, whole = segment
    record = framing.framed(framing.TAG.pack(tag) + json.dumps(content).encode() + tail)
    assert read_steps(path, whole + record)[0] == 20


def test_a_journal_of_a_newer_version_is_marked_and_not_guessed_at(segment):
    path, whole = segment
    count, (gap,) = read_steps(path, framing.record(framing.HEADER, {"version": 2}) + whole)
    assert count == 0 and "newer version" in gap


def test_the_journal_needs_only_the_standard_library():
    program = "import recorder.journal, recorder.launch.writer_process"
    python("-S", "-c", program, env={"PYTHONPATH": os.path.dirname(sys.modules["recorder"].__path__[0])})
