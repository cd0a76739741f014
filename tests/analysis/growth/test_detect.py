"""Seeded properties of the detector, over series as counters and as deep samples see them."""

import math
from collections import Counter

import numpy as np
import pytest

from memviewer.analysis.growth.detect import Shape, detect

TRIALS = 150


def at_samples(steps):
    x = [1]
    while (later := x[-1] + math.ceil(x[-1] * 0.15)) < steps:
        x.append(later)
    return np.array([*x, steps], float)


def at_steps(steps):
    return np.unique(np.linspace(1, steps, min(steps, 1000)).round())


def noise(random, x, height):
    return random.uniform(0, height, len(x))


def warm_up(random, x, n):
    return random.uniform(0, 50) * n * np.minimum(x, random.integers(2, 5))


# From a generator, places and the run's length to sizes that grow by 1 per step in the end.
GROWING = {
    "steady": lambda r, x, n: x,
    "after warm-up": lambda r, x, n: x + warm_up(r, x, n),
    "noisy": lambda r, x, n: x + noise(r, x, n / 10),
    "stairs": lambda r, x, n: x - x % (n // r.integers(6, 20)),
    "late": lambda r, x, n: np.maximum(x - r.uniform(0.2, 0.5) * n, 0),
    "late, after a trickle": lambda r, x, n: x / 500 + np.maximum(x - n / 2, 0) + warm_up(r, x, n),
    "under a small sawtooth": lambda r, x, n: x + x % r.integers(3, 8),
    "with a large jump": lambda r, x, n: x + 100 * n * (x > r.uniform(0.1, 0.95) * n),
    "with a spike": lambda r, x, n: x + 100 * n * (x == x[r.integers(len(x) // 2)]),
    "after a buffer has filled": lambda r, x, n: x + 30 * np.minimum(x, r.uniform(0.1, 0.4) * n),
    "while a data set is released": lambda r, x, n: x + 100 * n * (x < r.uniform(0.1, 0.95) * n),
}
HEALTHY = {
    "flat": lambda r, x, n: 0 * x,
    "warm-up": warm_up,
    "noise": lambda r, x, n: noise(r, x, n) + warm_up(r, x, n),
    "a buffer that fills": lambda r, x, n: np.minimum(x, r.uniform(0.1, 0.8) * n),
    "a noisy buffer that fills": lambda r, x, n: np.minimum(x, r.uniform(0.1, 0.6) * n) + noise(r, x, n / 50),
    "two jumps": lambda r, x, n: warm_up(r, x, n) + n * sum(x > r.uniform(0, n) for _ in range(2)),
    "stairs that end": lambda r, x, n: np.minimum(x // (n // 10), r.integers(3, 7)),
    "saturating": lambda r, x, n: n * (1 - np.exp(-r.uniform(6, 20) * x / n)),
    "emptied again and again": lambda r, x, n: x % (n // r.integers(2, 12) + 1),
}


def trials(size, places):
    random = np.random.default_rng(0)
    for _ in range(TRIALS):
        steps = int(10 ** random.uniform(1.8, 5))
        x = places(steps)
        yield detect(x, 1e9 + 1000.0 * size(random, x, steps))


@pytest.mark.parametrize("places", [at_steps, at_samples])
@pytest.mark.parametrize("name", GROWING)
def test_growth_is_found_at_its_rate(name, places):
    found = list(trials(GROWING[name], places))
    missed = [trend for trend in found if not trend.grows]
    # A few samples cannot always tell growth from noise, but the counter of its pool can.
    assert len(missed) <= (0 if places is at_steps else 0.1) * TRIALS, Counter(t.shape for t in missed)
    assert np.mean([abs(trend.rate / 1000 - 1) <= 0.25 for trend in found if trend.grows]) >= 0.9


@pytest.mark.parametrize("places", [at_steps, at_samples])
@pytest.mark.parametrize("name", HEALTHY)
def test_what_ends_or_is_released_is_no_growth(name, places):
    assert sum(trend.grows for trend in trials(HEALTHY[name], places)) <= 0.01 * TRIALS


@pytest.mark.parametrize("places", [at_steps, at_samples])
@pytest.mark.parametrize("factor", [1.5, 2])
def test_a_buffer_that_is_made_larger_when_full_grows_wherever_the_run_ends(places, factor):
    def capacity(random, x, n):
        return factor ** np.ceil(np.log(x) / np.log(factor))

    assert all(trend.grows for trend in trials(capacity, places))


def test_a_leak_under_a_larger_sawtooth_shows_in_its_low_points():
    x = at_steps(1000)
    trend = detect(x, 1000.0 * x + 50_000 * (x % 100))
    assert trend.rate == pytest.approx(1000, rel=0.1)


def test_the_last_tooth_over_a_leak_is_no_faster_growth_wherever_the_run_ends():
    for steps in range(125, 400):
        x = at_steps(steps)
        assert detect(x, 1000.0 * x + 2000 * (x % 60)).rate <= 1250, steps


def test_a_trickle_from_spike_to_spike_hides_no_leak_after_the_last():
    x = at_steps(399)
    trend = detect(x, 20 * x + 1e6 * (x % 100 == 0) + 1000 * np.maximum(x - 305, 0))
    assert trend.rate == pytest.approx(1020, rel=0.25)


@pytest.mark.parametrize("places", [at_steps, at_samples])
@pytest.mark.parametrize("start", [1, 40, 150, 220])
def test_the_start_is_that_of_the_growth_and_not_of_warm_up_or_a_trickle(places, start):
    x = places(400)
    trend = detect(x, 5e6 * (x > 2) + 40 * x + 14_000 * np.maximum(x - start, 0))
    assert (trend.shape, trend.since) == (Shape.STEADY, pytest.approx(start, abs=2))
    assert trend.rate == pytest.approx(14_040)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        (Shape.FLAT, lambda x: 0 * x),
        (Shape.WARM_UP, lambda x: np.minimum(x, 8)),
        (Shape.PERIODIC, lambda x: x % 50),
        (Shape.LEVELLED, lambda x: np.minimum(x, 200)),
        (Shape.STEADY, lambda x: x),
        (Shape.STAIRS, lambda x: x // 50),
        (Shape.DOUBLING, lambda x: 2 ** np.ceil(np.log2(x))),
    ],
)
def test_each_shape_has_its_name(shape, size):
    x = at_steps(400)
    assert detect(x, 1000.0 * size(x)).shape is shape


def test_growth_that_goes_unseen_is_slower_than_the_resolution():
    random, x = np.random.default_rng(1), at_steps(300)
    for rate in 10 ** random.uniform(0, 4, 300):
        trend = detect(x, rate * x + noise(random, x, 1e5))
        assert trend.grows or rate <= trend.resolution


@pytest.mark.parametrize("last", [(57, 120), (300,), (40, 5000), (1000, 100_000)])
def test_steady_growth_is_found_when_the_last_samples_are_far_apart(last):
    """As on a busy machine, where samples have used up their time."""
    x = np.array([4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 26, *last], float)
    trend = detect(x, 1000 * x)
    assert trend.grows and trend.rate == pytest.approx(1000)
