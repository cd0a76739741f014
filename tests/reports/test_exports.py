"""Markdown, the trace for Perfetto, and a recording to pass on."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from memviewer.analysis.allocator.messages import parse
from memviewer.analysis.error_facts import facts_of, memory_error_in
from memviewer.reports.anonymize import anonymized
from memviewer.reports.card import Card
from memviewer.reports.content import Report
from memviewer.reports.markdown import markdown_blocks
from memviewer.reports.wording import heading
from memviewer.store import open_run
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run
from tests.reports.conftest import BYTES_PER_STEP
from tests.support.cli import record

pytestmark = pytest.mark.full

# From "Trace Event Format": the fields that each type of event needs beside `ph`, `name`, `pid`, `tid`, `ts`.
REQUIRED = {"M": {"args"}, "C": {"args"}, "X": {"dur"}, "B": set(), "E": set()}


def test_markdown_has_the_finding_and_keeps_all_recorded_text_in_code(cli, leaky):
    text = cli("report", leaky.path, "--markdown").out
    assert "**LEAK** `" in text and "history[" in text and "\x1b" not in text
    prose = re.sub(r"(`+).*?\1", "", text, flags=re.S)
    assert set(prose.split()) <= {"**LEAK**", "**WARNING**", "**PEAK**", "**NOTE**"}


def test_backticks_in_a_text_cannot_end_its_code():
    headline, rows = markdown_blocks([Card("LEAK", "a `` b", (("held by", "```\n@someone"),))])
    assert headline == "**LEAK** ``` a `` b ```"
    assert rows == "````text\nheld by  ```\\n@someone\n````"


def test_the_trace_follows_the_trace_event_format_and_has_counters_steps_and_phases(cli, leaky):
    cli("export", leaky.path, "--format", "perfetto", "-o", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    for event in events:
        assert event.keys() >= {"ph", "name", "pid", "tid", "ts"} | REQUIRED[event["ph"]]
        assert type(event["pid"]) is type(event["tid"]) is int and event["ts"] >= 0
        assert event["ph"] != "C" or all(type(value) is float for value in event["args"].values())
    steps = [event for event in events if event["ph"] == "X"]
    assert [event["name"] for event in steps] == [f"step {number}" for number in range(2, 81)]
    assert all(one["ts"] + one["dur"] <= later["ts"] for one, later in pairwise(steps))
    assert "".join(event["ph"] for event in events if event["ph"] in "BE") == "BE" * 80
    tensors = [event["args"]["bytes"] for event in events if event["name"] == "CPU tensors"]
    assert max(tensors) >= 80 * BYTES_PER_STEP
    assert [event["args"]["value"] for event in events if event["name"] == "loss"][-1] == 79 / 2


def test_the_trace_lines_up_with_that_of_torchs_profiler(cli, tmp_path):
    script = """
        import time, torch
        from recorder import Recorder

        with Recorder() as recorder, torch.profiler.profile() as profile, recorder.phase("ours"):
            time.sleep(0.2)
            with torch.profiler.record_function("theirs"):
                pass
            time.sleep(0.2)
        profile.export_chrome_trace("theirs.json")
    """
    cli("export", record(tmp_path, script).path, "--format", "perfetto", "-o", "ours.json")
    ours, theirs = (
        json.loads(Path(f"{name}.json").read_text())["traceEvents"] for name in ("ours", "theirs")
    )
    (inner,), (begin, end) = (
        [e for e in events if e["name"] in ("ours", "theirs")] for events in (theirs, ours)
    )
    assert begin["ts"] < inner["ts"] < end["ts"] and begin["pid"] == inner["pid"]


def facts(run):
    part = Report([run]).parts[0]
    findings = [(f.severity, f.kind, f.title, f.bytes, f.bytes_per_step) for f in part.findings]
    return (
        heading(part).partition(": ")[2],
        findings,
        [(one.bytes, one.by_category) for one in part.anatomies],
    )


def test_an_anonymized_recording_has_the_same_facts_and_none_of_the_private_bytes(cli, leaky):
    cli("export", leaky.path, "--format", "recording", "--anonymize", "-o", "shared.h5")
    with open_run(leaky.path) as plain, open_run("shared.h5") as shared:
        assert facts(shared) == facts(plain) and shared.warnings == []
        before, after = (run.tables.read("text_bytes").tobytes() for run in (plain, shared))
    for private in (b"alice", b"secret project", b"patient-list-7", b"output = model("):
        assert private in before and private not in after


def test_a_run_that_was_left_running_still_was_when_anonymized():
    tables = MemoryTables()
    tables.add("info", [{"process": -1, "key": "detached", "value": "yes"}])
    tables.add("processes", [{"process": 0, "role": "main", "time": 0.0}])
    run = Run(tables, "run.h5")
    assert facts(anonymized([run])[0]) == facts(run) and "left running" in facts(run)[0]


def test_the_sizes_in_an_error_outlast_its_words():
    detail = (
        "RuntimeError: patient 17: CUDA out of memory. Tried to allocate 2.00 MiB (GPU 1; 4.00 GiB total "
        "capacity; 3.00 GiB already allocated; 0 bytes free; 3.50 GiB reserved in total by PyTorch)"
    )
    assert "patient" not in facts_of(detail)
    assert memory_error_in("RuntimeError" + facts_of(detail)) == parse(detail)
