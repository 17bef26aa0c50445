import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch.model.manifest import SweepPoint
from latentwatch.tables.sources import as_table
from latentwatch_training import Recipe
from latentwatch_training.calibration.thresholds import calibrate
from latentwatch_training.data.rows import select_rows
from latentwatch_training.data.splits import make_splits
from latentwatch_training.search import roc
from latentwatch_training.search.bottleneck import Trial, choose, sweep_autoencoder


def blocks_of(data, recipe):
    rows = select_rows(as_table(data), recipe)
    return make_splits(rows, rows.values, ~rows.marked, recipe)


def chosen(*curve):
    trials = [
        Trial(SweepPoint(size, *aucs), None, None, ([0, 1], [1, 1]))
        for size, aucs in enumerate(curve, 1)
    ]
    return choose(trials, 10).point.bottleneck


def test_the_smallest_size_near_the_best_is_chosen():
    assert chosen((0.9, 0.8), (0.984, 0.950), (0.988, 0.952)) == 2


def test_a_size_that_is_blind_to_single_sensors_is_passed_over():
    assert chosen((0.9995, 0.7), (1.0, 0.95), (1.0, 0.95)) == 2


def test_a_low_curve_that_keeps_rising_is_followed():
    assert chosen((0.70, 0.505), (0.78, 0.51), (0.85, 0.515)) == 3


def test_the_fine_round_finds_a_size_that_the_coarse_one_skips():
    random = np.random.default_rng(0)
    data = random.normal(size=(2000, 5)) @ random.normal(size=(5, 12))
    recipe = Recipe(steps=500, device="cpu")
    splits = blocks_of(data + random.normal(0, 0.1, data.shape), recipe)
    trials = sweep_autoencoder(splits, recipe, lambda *_: None)
    assert [trial.point.bottleneck for trial in trials] == [1, 2, 3, 4, 5, 6, 8, 11]
    assert choose(trials, 12).point.bottleneck == 5


def test_training_stops_early_once_validation_stops_improving():
    recipe = Recipe(bottleneck=3, steps=4000, device="cpu")
    noise = np.random.default_rng(0).normal(size=(50, 20))
    [trial] = sweep_autoencoder(blocks_of(noise, recipe), recipe, lambda *_: None)
    assert trial.curves.steps[-1] < 2000


def test_validation_is_the_newest_rows_and_the_faulty_blocks_are_permuted_from_it():
    order = np.random.default_rng(0).permutation(100)
    times = [f"2026-01-01 {minute // 60:02}:{minute % 60:02}:00" for minute in order]
    splits = blocks_of(pl.DataFrame({"when": times, "a": order**2, "b": -(order**2)}), Recipe())
    newest = (splits.centre + splits.scale * splits.validation)[:, 0]
    assert np.sqrt(np.sort(newest)).round().tolist() == list(range(70, 100))
    permuted, validation = splits.permuted[:30], splits.validation
    assert np.array_equal(np.sort(permuted, axis=0), np.sort(validation, axis=0))
    assert abs(np.corrcoef(splits.permuted.T)[0, 1]) < 0.1
    assert (splits.one_column[:30] != validation).sum(axis=1).max() == 1


@given(*[st.lists(st.integers(0, 5), min_size=1)] * 2)
def test_auc_is_the_share_of_pairs_in_the_right_order(normal, faulty):
    pairs = [(f > n) + (f == n) / 2 for n in normal for f in faulty]
    assert roc.auc(np.array(normal), np.array(faulty)) == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize(("rows", "rate"), [(100, 0.01), (100, 0.001), (20_000, 0.01)])
def test_thresholds_keep_the_false_alarm_rate_even_past_what_the_rows_can_show(rows, rate):
    random = np.random.default_rng(0)
    fresh = random.chisquare(4, 200_000)
    thresholds = [calibrate(random.chisquare(4, rows)).threshold(rate) for _ in range(50)]
    real = np.array([np.mean(fresh > one) for one in thresholds])
    assert np.mean(real <= rate) >= 0.85
    assert real.mean() > rate / 50


def test_the_rate_holds_when_validation_has_few_independent_samples():
    random = np.random.default_rng(0)
    slow = np.convolve(random.normal(size=60_000), np.ones(50) / 50**0.5, "same")
    scores = 3 * slow**2 + random.chisquare(2, len(slow))
    real = [np.mean(scores > calibrate(block).threshold(0.01)) for block in np.split(scores, 200)]
    assert np.mean(real) < 0.01
