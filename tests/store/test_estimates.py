"""Older recordings estimated their holders. They are fitted to the counters as they are read."""

import random

import pytest

from memviewer.analysis.diagnosis import diagnose
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run

ITEM = 1 << 16
STEPS = range(200, 1001, 50)


def older_run(measured, counted, heap=lambda step: 0, items=lambda step: step, bound=None):
    """A list of tensors. The arguments give its estimated bytes, and the counters, by step."""
    tables, me = MemoryTables(), {"process": 0}
    tables.add("processes", [{**me, "time": 0, "role": "main"}])
    tables.add("step_sources", [{**me, "time": 0, "source": "optimizer"}])

    def counters(step):
        when = {**me, "step": step, "time": step, "own_bytes": 0}
        return when | {"tensor_bytes": counted(step), "heap_bytes": counted(step) + heap(step)}

    tables.add("steps", [counters(step) for step in range(1, STEPS[-1] + 1)])
    for sample, step in enumerate(STEPS):
        facts = {"sample": sample, "trigger": "step", "complete": 1, "census": 1, "python_blocks": 0}
        tables.add("samples", [counters(step) | facts])
        sizes = dict.fromkeys(("retained_bytes", "tensor_bytes"), round(measured(step)))
        where = {"sample": sample, "holder": 0, "path": "global kept", "origin": "user", "device": "cpu"}
        counts = {"objects": 1, "items": items(step), "tensors": items(step), "bound": bound, "estimated": 1}
        tables.add("holders", [{**me, **where, **sizes, **counts, "type": "deque"}])
    return Run(tables, "run")


def leaks(run):
    return [(one.holder, one.bytes_per_step) for one in diagnose(run) if one.severity == "leak"]


@pytest.mark.parametrize("error", [0.6, 1.7])
def test_an_estimate_that_is_off_is_one_leak_at_the_counters_rate(error):
    run = older_run(lambda step: error * ITEM * step, lambda step: ITEM * step)
    assert leaks(run) == [("global kept", pytest.approx(ITEM, rel=0.001))]
    last = run.sample_rows("holders", 0, len(STEPS) - 1)
    assert last["retained_bytes"].tolist() == [pytest.approx(ITEM * STEPS[-1], rel=0.001)]


def test_the_wandering_size_of_a_full_buffer_is_no_growth():
    noise = random.Random(0)
    run = older_run(
        lambda step: ITEM * (1000 + step / 8 + noise.random()), lambda _: 1000 * ITEM, items=lambda _: 1000
    )
    assert leaks(run) == []


def test_a_buffer_with_a_bound_does_not_take_in_a_leak_beside_it():
    run = older_run(lambda step: ITEM * step, lambda step: 3 * ITEM * step // 2, bound=5000)
    assert leaks(run) == [(None, pytest.approx(ITEM / 2, rel=0.01))]


def test_tensors_that_the_allocator_does_not_count_explain_the_heap():
    run = older_run(lambda step: ITEM * step, lambda _: 0, heap=lambda step: ITEM * step)
    assert leaks(run) == [("global kept", pytest.approx(ITEM, rel=0.001))]
