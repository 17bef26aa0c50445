"""What the default score finds, and what it lets pass."""

import numpy as np
import onnxruntime
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentwatch.model.graph import Graph
from latentwatch.runs import Runs
from latentwatch.simulator import simulate
from tests.records import SENSORS

ROW = pl.int_range(pl.len())
PLANT = simulate(1200, pumps=1, seed=3)
DURING = ROW.is_between(600, 800)


def blamed(scores, rows):
    return scores.to_polars()["top_sensor"][rows].drop_nulls().mode().to_list()


def test_a_sensor_that_sticks_or_turns_noisy_within_its_range_is_found_and_named(model):
    noise = np.random.default_rng(0).normal(0, 0.15, len(PLANT))
    for faulty in (pl.lit(PLANT["vibration"][600]), pl.col("vibration") + noise):
        table = PLANT.with_columns(vibration=pl.when(DURING).then(faulty).otherwise("vibration"))
        scores = model.score(table)
        assert scores.is_anomaly[640:800].mean() > 0.8
        assert blamed(scores, slice(640, 800)) == ["vibration"]


def test_healthy_pumps_raise_no_incident_in_a_day(model):
    flags = model.score(simulate(21_600, seed=9)).is_anomaly.reshape(-1, 4)
    assert not (flags[2:] & flags[1:-1] & flags[:-2]).any()


def test_a_shift_too_small_for_one_row_is_found_as_it_lasts(model):
    shifted = PLANT.with_columns(pl.col("vibration") + 0.09 * DURING)
    assert model.score(shifted.with_columns(asset=ROW)).is_anomaly[620:800].mean() < 0.3
    assert model.score(shifted).is_anomaly[620:800].mean() > 0.6


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("spreads", [0.3, 1, 5, 1e4])
def test_a_lone_spike_flags_at_most_two_more_rows(model, sensor, spreads):
    spikes = (ROW % 100 == 50) * spreads * PLANT[sensor].std()
    flags = model.score(PLANT.with_columns(pl.col(sensor) + spikes)).is_anomaly
    flags = (flags & ~model.score(PLANT).is_anomaly).reshape(-1, 100)
    assert flags[:, 51:].sum(axis=1).max() <= 2
    assert spreads < 5 or flags[:, 50].all()


def test_a_gross_fault_is_forgotten_within_fifty_rows(model):
    flags = model.score(PLANT.with_columns(pl.col("temperature") + 7000 * DURING)).is_anomaly
    assert flags[600:801].all()
    assert not flags[850:900].any()


def test_a_missing_reading_costs_no_further_pass_and_raises_no_alarm(model, monkeypatch):
    passes, run = [], Graph.run
    monkeypatch.setattr(Graph, "run", lambda *arguments: passes.append(1) or run(*arguments))
    for sensor in SENSORS:
        down = PLANT.with_columns(pl.when(DURING).then(np.nan).otherwise(sensor).alias(sensor))
        assert model.score(down).is_anomaly.mean() < 0.003
    assert len(passes) == len(SENSORS)


def test_the_file_runs_in_plain_onnx_runtime_with_the_readings_alone(model):
    session, values = onnxruntime.InferenceSession(model.content), PLANT.select(SENSORS).to_numpy()
    assert [x.name for x in session.get_inputs()] == ["values"]
    [errors] = session.run(["reconstruction_error"], {"values": values})
    np.testing.assert_allclose(errors, model.score(PLANT).reconstruction_error, 1e-4, 1e-6)


@given(st.integers(0, 1000), st.integers(1, 700), st.integers(1, 40), st.booleans())
def test_moving_averages_equal_the_plain_loop(seed, rows, assets, all_move):
    random = np.random.default_rng(seed)
    slots, moves = np.sort(random.integers(assets, size=rows)), random.random(rows) < 0.8
    values, weights = random.normal(size=(rows, 2)), random.choice([0.01, 0.5, 1], rows)
    state = random.normal(size=(assets, 2)).astype(np.float32)
    plain, expected = state.astype(float), []
    for slot, value, weight, moved in zip(slots, values, weights, moves | all_move, strict=True):
        expected.append([plain[slot].copy(), plain[slot] + weight * (value - plain[slot])])
        plain[slot] = expected[-1][int(moved)]
    runs = Runs(slots, None if all_move else moves)
    found = runs.advance_average(values.astype(np.float32), weights, state)
    np.testing.assert_allclose(np.stack(found, axis=1), expected, atol=1e-5)
    np.testing.assert_allclose(state, plain, atol=1e-5)
