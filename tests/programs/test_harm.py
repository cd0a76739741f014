"""Each program of harm/ prints the same and ends the same, plain and recorded."""

from pathlib import Path

import pytest

from tests.support.cli import memviewer, python

pytestmark = pytest.mark.programs

BRIEF = ["forks_with_one_thread", "gc_freeze_and_tracer", "jit_trace", "pdb_assignment"]
PROGRAMS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.brief] if path.stem in BRIEF else [])
    for path in sorted(Path(__file__).with_name("harm").glob("*.py"))
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_does_what_it_does_unrecorded(tmp_path_factory, program):
    plain = python(program, cwd=tmp_path_factory.mktemp("plain"))
    recorded = memviewer("run", program, cwd=tmp_path_factory.mktemp("recorded"))
    assert recorded.stdout == plain.stdout != ""
