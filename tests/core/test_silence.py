"""Which assets can fall silent. Arrivals are given, so that hours take no time."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch import History
from latentwatch.batch import Batch
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats.local_time import Times
from latentwatch.incidents.tracker import Tracker
from latentwatch.incidents.types import Rules
from latentwatch.pipeline import Pipeline
from latentwatch.simulator import simulate
from tests.records import SENSORS

NOW = 1_800_000_000.25
VALUES = simulate(600, pumps=1, seed=4).select(SENSORS).to_numpy()
STEPS = np.arange(600.0)
HISTORIES = defaultdict(History)  # by tracker


@pytest.fixture
def tracker(model):
    return Tracker(model, 1e30, Rules())


def feed(model, tracker, times, arrivals, cuts=()):
    """The states of the silent incidents that these records of one asset cause."""
    entries = []
    for rows in np.split(np.arange(len(times)), sorted(cuts)):
        batch = Batch(VALUES[rows], {"asset": ["a"] * len(rows)})
        entries += Pipeline(model, 1e30, tracker, HISTORIES[tracker]).run(
            batch, Times(times[rows]), Delivery(arrivals[rows])
        )[2]
    return [entry.state for entry in entries if entry.kind == "silent"]


@pytest.mark.parametrize("offset", [0, 90, -90, 5.5 * 3600, -8 * 3600, 1e9])
@pytest.mark.parametrize("per_delivery", [1, 30])
def test_an_asset_whose_times_keep_pace_falls_silent_whatever_its_clock(
    model, tracker, offset, per_delivery
):
    jitter = np.random.default_rng(0).uniform(0, 0.4, 600)[::per_delivery].repeat(per_delivery)
    arrivals = NOW + (STEPS // per_delivery + 1) * per_delivery + jitter
    assert feed(model, tracker, NOW - offset + STEPS, arrivals) == []
    assert tracker.open_silent(arrivals[-1] + 50) == []
    assert [entry.state for entry in tracker.open_silent(arrivals[-1] + 70)] == ["opened"]
    assert tracker.open_silent(arrivals[-1] + 80) == []


@pytest.mark.parametrize("pace", [3, 60, 1e6])
def test_the_end_of_a_replay_is_no_silence(model, tracker, pace):
    assert feed(model, tracker, NOW - 1e6 + STEPS, NOW + STEPS / pace) == []
    assert tracker.open_silent(NOW + 1e5) == []


def test_a_clock_that_is_put_forward_is_no_gap_and_the_asset_stays_live(model, tracker):
    assert feed(model, tracker, NOW + 3600 + STEPS + 3600 * (STEPS > 300), NOW + STEPS) == []
    assert tracker.open_silent(NOW + 700)


def test_a_slow_replay_is_counted_and_only_its_real_gap_is_a_silence(model, tracker):
    times = NOW - 1e6 + 120 * STEPS + 3600 * (STEPS > 300)
    assert feed(model, tracker, times, NOW + STEPS / 1e4) == ["opened", "closed"]
    assert tracker.counts["slow"] == 598


def test_a_slow_live_feed_falls_silent_only_when_it_stops(model, tracker):
    times = NOW + 120 * STEPS
    assert feed(model, tracker, times, times + 0.1) == []
    assert tracker.open_silent(times[-1] + 119) == []
    assert tracker.open_silent(times[-1] + 400)


def test_an_interruption_of_the_service_is_no_silence_but_delays_none_for_long(model, tracker):
    times = NOW + STEPS[:100]
    feed(model, tracker, times, times + 0.1)
    tracker.interruptions.add(NOW + 100, NOW + 166)
    assert tracker.open_silent(NOW + 170) == []
    assert feed(model, tracker, times + 170, times + 170.1) == []
    tracker.interruptions.add(NOW + 270, NOW + 1000)
    assert tracker.open_silent(NOW + 1050) == []
    assert tracker.open_silent(NOW + 1061)


@given(st.integers(0, 100), st.sets(st.integers(1, 599), max_size=20))
def test_silence_does_not_depend_on_batches(model, seed, cuts):
    random = np.random.default_rng(seed)
    steps = random.choice([0, 0.2, 1, 120], 600, p=[0.1, 0.1, 0.75, 0.05])
    times = NOW + 7200 + np.cumsum(steps + 500 * (random.random(600) < 0.01))
    whole, pieces = Tracker(model, 1e30, Rules()), Tracker(model, 1e30, Rules())
    arrivals = NOW + np.cumsum(steps)
    assert feed(model, pieces, times, arrivals, cuts) == feed(model, whole, times, arrivals) != []
    assert pieces.to_bytes(["a"]) == whole.to_bytes(["a"])


@pytest.mark.parametrize("cuts", [(), range(95, 130)])
def test_two_records_of_a_replay_that_are_stamped_ahead_are_no_gap(model, tracker, cuts):
    times = NOW - 1e6 + STEPS + 86_400 * np.isin(STEPS, [100, 101])
    assert feed(model, tracker, times, NOW + STEPS / 100, cuts) == []
    assert tracker.open_silent(NOW + 1e5) == []


def test_a_gap_just_before_the_end_of_a_replay_is_reported_after_a_wait(model, tracker):
    times = NOW - 1e6 + STEPS + 3600 * (STEPS > 597)
    assert feed(model, tracker, times, NOW + STEPS / 100) == []
    assert [entry.state for entry in tracker.open_silent(NOW + 70)] == ["opened", "closed"]
    assert tracker.open_silent(NOW + 1e5) == []
