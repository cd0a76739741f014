"""Fuzz the snapshot reader, and the analysis of what it accepts.

    python -m tests.fuzz.fuzz_snapshots [EXAMPLES]

Hypothesis damages sound snapshots in a few places at once, and prints the smallest damage that fails.
"""

import copy
import json
import sys
import tempfile
import warnings
from pathlib import Path

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from memviewer.analysis.diagnosis import diagnose
from memviewer.store.allocator import allocators
from memviewer.store.snapshots.reader import Refusal
from memviewer.store.snapshots.reader.flatten import ACTIONS
from tests.store.snapshots.test_damaged_snapshots import ODD_VALUES, containers, sound, use
from tests.store.snapshots.test_import import labelled
from tests.support.gpu.snapshots import as_run

SOUND = [sound(""), sound("expandable_segments:True"), json.dumps(labelled())]
VALUES = st.one_of(
    st.sampled_from([*ODD_VALUES, *ACTIONS, "annotate", "\ud800", float("inf"), -(1 << 63), (1 << 63) - 1]),
    st.sampled_from(["max_split_size_mb:", "roundup_power2_divisions:[", "max_split_size_mb:" + "9" * 30]),
    st.integers(-(1 << 65), 1 << 65),
)


def places(snapshot):
    """By the name of the key, so that rare keys are damaged as often as common ones."""
    found = {}
    for owner in containers(snapshot):
        for key in owner if isinstance(owner, dict) else range(len(owner)):
            found.setdefault(key if isinstance(key, str) else "[]", []).append((owner, key))
    return found


def damage(snapshot, draw):
    if not (by_name := places(snapshot)):
        return
    alike = by_name[draw(st.sampled_from(sorted(by_name)))]
    owner, key = alike[draw(st.integers(0, len(alike) - 1))]
    how, before = draw(st.sampled_from(["replace", "replace", "shift", "delete", "repeat"])), owner[key]
    if how == "delete":
        del owner[key]
    elif how == "repeat" and isinstance(owner, list):
        owner.insert(key, copy.deepcopy(before))
    elif how == "shift" and type(before) is int:
        owner[key] += draw(st.sampled_from([-1, 1])) << draw(st.integers(0, 45))
    else:
        owner[key] = copy.deepcopy(draw(VALUES))
    note(f"{how} {key!r}: {before!r:.60} in {owner!r:.300}")


def check(snapshot, folder):
    try:
        run = as_run(snapshot)
    except Refusal:
        return
    diagnose(run)
    reserved = sum(one.reserved_bytes for one in use(run, folder))
    assert reserved == sum(segment["total_size"] for segment in snapshot["segments"])
    for allocator in allocators(run):
        for address in allocator.last().blocks["address"][:3].tolist():
            allocator.labels(address)


def main(examples=2000):
    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def fuzz(data):
        snapshot = json.loads(SOUND[data.draw(st.integers(0, len(SOUND) - 1))])
        for _ in range(data.draw(st.integers(1, 3))):
            damage(snapshot, data.draw)
        check(snapshot, Path(folder))

    warnings.simplefilter("error", RuntimeWarning)  # NumPy's word that a number overflowed
    with tempfile.TemporaryDirectory() as folder:
        fuzz()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
