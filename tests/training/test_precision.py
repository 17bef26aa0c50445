"""Readings with fewer digits than in training, and histories with gross faults."""

import numpy as np
import polars as pl
import pytest

from latentwatch import History
from latentwatch_training import train
from latentwatch_training.pipeline import run_training
from latentwatch_training.recipe import Recipe
from tests.rig import Service, run

ROW = pl.int_range(pl.len())


def vessel(rows, seed):
    """Two pressures that agree far more closely than their third digit."""
    random = np.random.default_rng(seed)
    load = np.convolve(random.normal(size=rows + 19), np.ones(20) / np.sqrt(20), "valid")
    means = {"inlet": 2.97 + 0.006 * load, "outlet": 2.91 + 0.006 * load, "flow": 41 + load}
    noise = {"inlet": 1e-4, "outlet": 1e-4, "flow": 0.3}
    readings = {name: random.normal(x, noise[name]).round(6) for name, x in means.items()}
    return pl.DataFrame(readings | {"time": 1.7e9 + np.arange(rows)})


def rounded(table):
    return table.with_columns(pl.exclude("time").round_sig_figs(3))


@pytest.fixture(scope="module")
def fine():
    return train(vessel(3000, 0), bottleneck=1, steps=300)


def test_rounding_raises_no_alarms_and_hides_no_real_fault(fine):
    later = vessel(2000, 1)
    one = later.with_columns(pl.col("inlet").round(2))
    for table in (rounded(later), one, rounded(later).cast({"inlet": pl.Float32})):
        assert fine.score(table).is_anomaly[5:].mean() < 0.005
    assert fine.score(rounded(later).with_columns(asset=ROW)).is_anomaly.mean() < 0.02
    assert fine.score(rounded(later.with_columns(pl.col("inlet") + 0.04))).is_anomaly.mean() > 0.95


def test_fine_readings_are_judged_as_finely_as_before(fine):
    shifted = vessel(2000, 1).with_columns(pl.col("inlet") + 0.002)
    assert fine.score(shifted).is_anomaly.mean() > 0.99


def test_rounding_is_found_the_same_in_any_batches(fine):
    table = pl.concat(
        [rounded(vessel(300, 1))[:100], vessel(300, 1)[100:200], vessel(300, 1)[200:]]
    )
    table = table.with_columns(
        pl.when(ROW % 17 == 0).then(np.nan).otherwise("inlet").alias("inlet")
    )
    history = History()
    pieces = [fine.score(piece, history=history).score for piece in table.iter_slices(7)]
    np.testing.assert_allclose(np.concatenate(pieces), fine.score(table).score, 1e-3)


def test_rounded_readings_are_a_problem_and_a_stuck_round_one_is_not(fine, redis, name, tmp_path):
    fine.save(model := tmp_path / "m.onnx")
    later = vessel(600, 1)
    with Service(redis, name=name, model=model) as service:
        service.client.send(later[:300].with_columns(inlet=3.0))
        assert service.drained()["anomalies"] > 250
        assert "feed_precision" not in service.problems()
        service.client.send(later[300:].with_columns(pl.col("outlet").round(2)))
        assert "fewer digits than in training: 'outlet'." in service.problem("feed_precision")
    rounded(later).write_csv(tmp_path / "later.csv")
    result = run("score", model, tmp_path / "later.csv", "-o", tmp_path / "out.csv")
    assert "fewer digits than in training" in result.stderr


@pytest.mark.parametrize(("sensors", "is_timed"), [(5, True), (40, False)])
def test_no_row_with_one_far_reading_stays_in_training(sensors, is_timed):
    random = np.random.default_rng(0)
    values = random.normal(size=(3000, 2)) @ random.normal(size=(2, sensors))
    values += random.normal(size=values.shape)
    far, faulty = random.choice(3000, 60, replace=False), random.integers(sensors, size=60)
    values[far, faulty] += 9 * values.std(axis=0)[faulty]
    table = pl.DataFrame(values).with_columns(
        **{"time": 1.7e9 + np.arange(3000)} if is_timed else {}
    )
    trimmed = run_training(table, Recipe(bottleneck=2, steps=200)).trimmed
    assert all(any(x.first <= row <= x.last for x in trimmed) for row in far)
    assert sum(x.rows for x in trimmed) < 80
