"""Inputs that once broke a parser, and the seeds of the fuzzers."""

import pytest

from memviewer.common.errors import MemviewerError
from tests.fuzz import fuzz_journal, fuzz_protocol
from tests.fuzz.fuzz_protocol import HELLO, OPENED, STATE, conversation
from tests.store.remote.test_messages import scripted  # noqa: F401

JOURNALS = {"a newer header after rows": b'\0\0\0\0{"version": 7}' + fuzz_journal.BREAK}
ANSWERS = {
    "a run of no known kind": conversation(HELLO, {"runs": [{**OPENED["runs"][0], "kind": None}]}, STATE)
}


@pytest.mark.parametrize("name", JOURNALS)
def test_a_journal_that_the_fuzzer_found(name):
    fuzz_journal.check(JOURNALS[name])


@pytest.mark.parametrize("name", ANSWERS)
def test_answers_that_the_fuzzer_found(name):
    fuzz_protocol.check(ANSWERS[name])


def test_the_seeds_pass():
    for seed in fuzz_journal.seeds():
        fuzz_journal.check(seed)
    for seed in fuzz_protocol.SEEDS:
        fuzz_protocol.check(seed)


def test_rows_too_wide_for_any_request_are_not_asked_for_without_end(scripted):  # noqa: F811
    wide = {"steps": [[f"{number:x}", "<i8"] for number in range(1 << 19 | 1)]}
    with pytest.raises(MemviewerError, match="makes no sense"):
        scripted({**HELLO, "columns": wide}, OPENED, STATE, {"error": "asked for no rows"})
