import pickle
import random

import numpy as np
import pytest

from memviewer.analysis.allocator import rasters
from memviewer.reports import torch_snapshot
from memviewer.store.allocator import ALLOCATED, FREE, PENDING, allocators, trace, track
from memviewer.store.allocator.lifetimes import Lifetimes
from memviewer.store.core.memory import MemoryTables
from memviewer.store.core.run import Run
from memviewer.store.snapshots import rewind
from recorder.format import Frame
from recorder.format.allocator import Action
from recorder.probes.base import Sample
from recorder.probes.layouts import AllocatorLayout, Differences, LayoutEntry, state_rows
from tests.support.gpu import MIB
from tests.support.gpu.snapshots import as_run, blocks_in, blocks_of, churn, device, dump

SETTINGS = ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that a short trace has many full states, pieces and chunks."""
    monkeypatch.setattr(rewind, "STATE_INTERVAL", 50)
    monkeypatch.setattr(track, "PIECE", 97)
    monkeypatch.setattr(trace, "_CHUNK", 130)


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_state_at_an_event_is_what_the_allocator_had_then(settings):
    gpu, truth = device(settings), {}
    churn(gpu, 2, 500, lambda: truth.update({len(gpu._ring): blocks_of(gpu.segments())}))
    snapshot = dump(gpu)
    raw = snapshot["device_traces"][0]
    at_once = [
        (a["action"], b["action"], a["addr"]) == ("free_requested", "free_completed", b["addr"])
        for a, b in zip([raw[0], *raw], raw, strict=False)
    ]
    (allocator,) = allocators(as_run(snapshot))
    for length, blocks in truth.items():
        if length and not any(at_once[length : length + 1]):
            assert blocks_in(allocator.at_event(length - 1 - sum(at_once[:length]))) == blocks


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("ring", [1, 40, 300])
def test_a_ring_that_has_wrapped_rewinds_to_the_segments_at_its_start(settings, ring):
    whole, wrapped = (allocators(as_run(dump(churn(device(settings, n), 3, 400))))[0] for n in (10**6, ring))
    early, late = whole.at_event(whole.trace.length - wrapped.trace.length), wrapped.at_event(0)
    columns = ["address", "size", "stream", "small", "expandable"]
    assert late.segments[columns].tolist() == early.segments[columns].tolist()
    used = [
        state.blocks[state.blocks["state"] > 0][["address", "requested"]].tolist() for state in (early, late)
    ]
    assert used[0] == used[1]


def lifetimes(trace):
    """All at once, where the pictures take them a part at a time."""
    pairing, parts = Lifetimes(), []
    for at, state, events in trace.chunks(0, trace.length):
        if state is not None:
            parts.append(pairing.open)
        spans = pairing.feed(at, state, events)
        parts.append(spans[spans["freed"]])
    return np.sort(np.concatenate([*parts, pairing.open]), order="order")


@pytest.fixture
def allocator():
    return allocators(as_run(dump(churn(device(), 4, 1500))))[0]


def test_series_and_lifetimes_agree_with_the_states(allocator):
    series, spans = allocator.trace.series(points=10**6), lifetimes(allocator.trace)
    for event in range(0, allocator.trace.length, 37):
        state, alive = allocator.at_event(event), (spans["born"] <= event) & (event < spans["died"])
        assert series.allocated_high[event] == state.allocated_bytes == spans["size"][alive].sum()
        assert series.reserved_low[event] == state.reserved_bytes


@pytest.mark.parametrize("points", [1, 7, 200])
def test_the_peak_survives_merging(allocator, points):
    exact, merged = allocator.trace.series(points=10**6), allocator.trace.series(points=points)
    assert len(merged.event) <= points
    assert merged.allocated_high.max() == exact.allocated_high.max()
    assert (exact.allocated_high[merged.peak_event] == merged.allocated_high).all()


def test_the_address_map_covers_exactly_the_area_of_all_lifetimes(allocator):
    raster = rasters.address_map(allocator, 100, 1400, 90, 50)
    series = allocator.trace.series(100, 1400, 10**6)
    assert raster.used.mean() * raster.high == pytest.approx(series.allocated_high.mean())
    assert raster.reserved.mean() * raster.high == pytest.approx(series.reserved_high.mean())


@pytest.mark.parametrize("draw", [rasters.address_map, rasters.stacked_lifetimes])
def test_a_pixel_names_a_block_that_is_alive_at_its_event(allocator, draw):
    raster = draw(allocator, 0, 10**9, 40, 30)
    assert (raster.address >= 0).mean() > 0.05
    for column, event in enumerate(raster.events.tolist()):
        blocks = allocator.at_event(event).blocks
        assert set(raster.address[column]) - {-1} <= set(blocks["address"][blocks["state"] == 1])
    assert draw(allocator, 0, 10**9, 40, 30, cancelled=lambda: True) is None


def test_the_stacked_view_keeps_a_spike_and_finds_a_block_thinner_than_a_pixel():
    gpu = device()

    def make_needle():
        return gpu.allocate(512)

    gpu.allocate(30 * MIB), make_needle()
    for turn in range(1000):
        gpu.free(gpu.allocate(70 * MIB if turn == 613 else 512))
    raster = rasters.stacked_lifetimes(
        allocators(as_run(dump(gpu)))[0], 0, 10**9, 20, 10, search="MAKE_needle"
    )
    assert raster.used[:, -1].round().tolist().count(1) == 1
    assert raster.matched[5].sum() * raster.high / 10 == pytest.approx(512)
    assert raster.matched[5].argmax() == 3


def block(address, size, **more):
    return LayoutEntry(Action.BLOCK, address, size, **more)


def test_windows_of_interleaved_processes_stay_apart_and_grow_live():
    tables = MemoryTables()
    run = Run(tables, "run")

    def add(process, *rows):
        tables.add("allocator_events", [{"process": process, "device": "cpu", **row} for row in rows])

    add(0, *state_rows("cpu", AllocatorLayout({}, {64: block(64, 64)}), Action.BEGIN))
    add(
        1,
        *state_rows("cpu", AllocatorLayout({}, {}), Action.BEGIN),
        {"action": Action.ALLOC, "address": 64, "size": 8},
    )
    add(0, {"action": Action.ALLOC, "address": 256, "size": 100})
    assert [one.last().allocated_bytes for one in allocators(run)] == [164, 8]
    add(0, *state_rows("cpu", AllocatorLayout({}, {1 << 40: block(1 << 40, 7)}), Action.BEGIN))
    add(
        0,
        {"action": Action.ALLOC, "address": 256, "size": 1},
        {"action": Action.FREE, "address": 256, "size": 1},
    )
    first = allocators(run)[0]
    assert first.trace.windows == [range(1), range(1, 3)]
    assert first.trace.series().allocated_high.tolist() == [164, 8, 7]
    assert blocks_in(first.at_event(0)) == [(64, 64, False), (128, 128, True), (256, 100, False)]
    spans = lifetimes(first.trace)[["size", "born", "died", "older", "freed"]].tolist()
    assert spans == [
        (64, 0, 1, True, False),
        (100, 0, 1, False, False),
        (7, 1, 3, True, False),
        (1, 1, 2, False, True),
    ]


def replayed(segments, live):
    """The rows of `blocks`, one block at a time. `live` is by address, the oldest first."""
    rows = []
    for number, start in enumerate(sorted(segments)):
        at = start
        for address in [*sorted(one for one in live if start <= one < start + 1024), start + 1024]:
            if address > at:
                rows.append((at, address - at, FREE, number, -1, -1))
            if address < start + 1024:
                size, state, step = live[address]
                rows.append((address, size, state, number, step, list(live).index(address)))
                at = address + size
    return rows


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_visits_to_a_growing_trace_gives_what_a_plain_replay_does(seed):
    chance, tables, segments, live, truth = random.Random(seed), MemoryTables(), set(), {}, []
    run, rows = Run(tables, "run"), [{"action": Action.BEGIN}]
    for step in range(900):
        start = 1024 * chance.choice([0, 1, 2, 5])
        address, size = start + 256 * chance.randrange(4), chance.choice([1, 100, 256])
        if start not in segments or (not any(start <= one < start + 1024 for one in live) and size == 1):
            action = Action.SEGMENT_FREE if start in segments else Action.SEGMENT_ALLOC
            segments, address, size = segments ^ {start}, start, 1024
        elif address not in live:
            action, live[address] = Action.ALLOC, (size, ALLOCATED, step)
        elif live[address][1] == ALLOCATED and size == 1:
            size, _, born = live[address]
            action, live[address] = Action.FREE_REQUESTED, (size, PENDING, born)
        else:
            size, state, _ = live.pop(address)
            action = Action.FREE if state == ALLOCATED else Action.FREE_COMPLETED
        rows.append({"action": action, "address": address, "size": size, "step": step})
        truth.append(replayed(segments, live))
        if chance.random() < 0.01:
            rows.append({"action": Action.RESTATE})
            rows += [{"action": Action.SEGMENT, "address": one, "size": 1024} for one in segments]
            for address, (size, state, born) in live.items():
                action = Action.BLOCK if state == ALLOCATED else Action.PENDING_BLOCK
                rows.append({"action": action, "address": address, "size": size, "step": born})
        if step % 30 == 29:
            tables.add("allocator_events", [{"process": 0, "device": "cuda:0", **row} for row in rows])
            rows, (allocator,) = [], allocators(run)
            for event in [step, *chance.sample(range(step), 6)]:
                found, wanted = allocator.at_event(event), truth[event]
                assert (
                    found.blocks[["address", "size", "state", "segment", "step", "order"]].tolist() == wanted
                )
                assert found.allocated_bytes == sum(row[1] for row in wanted if row[2] == ALLOCATED)
                assert found.largest_free_block_bytes == max(
                    row[1] * (row[2] == FREE) for row in [*wanted, [0] * 3]
                )


def sampled(layouts, lost=()):
    tables, differences = MemoryTables(), Differences("cuda:0")
    for number, layout in enumerate(layouts):
        differences.add(sample := Sample(number, number, 0.0, "step"), layout)
        sample.receipt.written = True
        if number not in lost:
            rows = sample.tables["allocator_samples"]
            tables.add("allocator_samples", [{"process": 0, "sample": number, **row} for row in rows])
    return Run(tables, "run")


def growing_layouts(count):
    segments = {0: LayoutEntry(Action.SEGMENT, 0, MIB)}
    fixed = {512 * n: block(512 * n, 512, stack=(Frame("a.py", n, "f", True),)) for n in range(20)}
    return [
        AllocatorLayout(segments, {**fixed, 512 * (30 + n): block(512 * (30 + n), 512 * (n + 1))})
        for n in range(count)
    ]


def test_samples_are_stored_as_differences_and_rebuilt():
    run = sampled(growing_layouts(40))
    (allocator,) = allocators(run)
    assert [allocator.at_sample(n).allocated_bytes for n in allocator.samples] == [
        512 * (21 + n) for n in range(40)
    ]
    assert run.tables.length("allocator_samples") < 40 * 22 / 4


def test_differences_from_a_lost_sample_are_not_applied():
    (allocator,) = allocators(sampled(growing_layouts(40), lost=[3]))
    assert allocator.samples[:3] == [0, 1, 2] and 4 < allocator.samples[3] < 20
    assert np.all([allocator.at_sample(n).allocated_bytes == 512 * (21 + n) for n in allocator.samples])


def test_a_run_without_a_gpu_exports_its_tensors_and_reads_back(tmp_path):
    tables = MemoryTables()
    rows = state_rows("cpu", AllocatorLayout({}, {64: block(64, 60)}), Action.BEGIN)
    rows += [{"action": Action.ALLOC, "address": address, "size": 100} for address in (256, 1 << 40)]
    rows += [{"action": Action.FREE, "address": 256, "size": 100}]
    tables.add("allocator_events", [{"process": 0, "device": "cpu", **row} for row in rows])
    torch_snapshot.write(Run(tables, "run"), tmp_path / "out")
    (again,) = allocators(as_run(pickle.loads((tmp_path / "out").read_bytes())))
    assert (again.device, again.trace.series().allocated_high.tolist()) == ("cpu", [160, 260, 160])
