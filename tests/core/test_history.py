"""A record's score depends on the model and on its asset's earlier records, and on nothing else."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from latentwatch import History
from latentwatch.model import scoring
from latentwatch.simulator import simulate
from latentwatch_training import train
from tests.rig import Service


def with_extras(plant):
    return plant.with_columns(
        litres=pl.col("flow").cum_sum().over("asset"),
        ambient=(pl.col("time") - pl.col("time").min()).dt.total_seconds() / 50
        + pl.col("flow") % 0.1,
    )


@pytest.fixture(scope="module")
def everything():
    """A model with every kind of history: jumps, a counter, asset baselines and a trailing one."""
    history = with_extras(simulate(400, pumps=3))
    model = train(history, bottleneck=2, steps=100, baseline="20s", asset_baseline=10)
    assert model.manifest.conditioning.counters == ("litres",)
    return model


def messy(seed):
    """With gaps in time, time going backwards, missing cells, empty rows and broken readings."""
    random, plant = np.random.default_rng(seed), with_extras(simulate(70, pumps=3, seed=seed))
    jumps = np.cumsum(random.choice([0, 15, 100, -50], len(plant), p=[0.985, 0.005, 0.005, 0.005]))
    values = plant.drop("time", "asset")
    cells = np.where(random.random(values.shape) < 0.03, np.nan, values.to_numpy())
    cells[random.integers(len(cells))], cells[random.integers(len(cells)), 1] = np.nan, 1e39
    times = plant["time"] + pl.Series(jumps * 1000).cast(pl.Duration("ms"))
    return pl.DataFrame(cells, values.columns).with_columns(times, plant["asset"])


@settings(max_examples=25)
@given(st.integers(0, 1000), st.sets(st.integers(1, 209), max_size=30))
def test_batching_interleaving_and_interruption_change_no_score(everything, seed, cuts):
    plant = messy(seed).with_row_index()
    expected = everything.score(plant).score
    turns = pl.Series(np.random.default_rng(seed).random(len(plant)) ** (1 + plant["index"] % 3))
    plant = plant.with_columns(turn=turns).sort(pl.col("turn").cum_sum().over("asset"))
    saved, scores = History().to_bytes([]), []
    for rows in np.split(np.arange(len(plant)), sorted(cuts)):
        (history := History()).load(saved)
        scores.append(everything.score(plant[rows], history=history).score)
        saved = history.to_bytes(history.assets)
    np.testing.assert_allclose(np.concatenate(scores), expected[plant["index"]], 1e-4)


def test_a_large_table_scores_in_parts_as_it_does_whole(everything, monkeypatch):
    whole = everything.score(messy(2), 0).to_polars()
    monkeypatch.setattr(scoring, "PART_VALUES", 100)
    assert_frame_equal(everything.score(messy(2), 0).to_polars(), whole, rel_tol=1e-4)


def test_the_stream_gives_the_offline_scores_across_a_kill_and_new_partitions(
    everything, redis, name, tmp_path
):
    everything.save(tmp_path / "m.onnx")
    plant = messy(1).with_row_index("id")
    for partitions, third in zip((1, 1, 3), plant.iter_slices(70), strict=True):
        with Service(
            redis, "--partitions", partitions, name=name, model=tmp_path / "m.onnx"
        ) as service:
            service.client.set_threshold(0)
            service.client.send(third[:30])
            service.post("/v1/records", third[30:].write_json())
            service.drained()
            events = sorted(service.client.events(), key=lambda event: event["id"])
        redis.client.delete(service.key("replicas"))
        redis.client.pexpire(service.key("lease:0"), 1500)  # spare most of the wait
    expected = everything.score(plant).score
    assert [event["score"] for event in events] == pytest.approx(
        expected[~np.isnan(expected)], 1e-4
    )


def test_a_lone_spike_flags_its_record_and_none_after_it(model, everything):
    plant = with_extras(simulate(200, pumps=1, seed=3))
    spiked = plant.clone()
    spiked[100, "vibration"] = 500
    for one in (model, everything):
        flags = one.score(spiked).is_anomaly & ~one.score(plant).is_anomaly
        assert np.flatnonzero(flags).tolist() == [100]


@pytest.mark.parametrize("shift", [timedelta(hours=1), timedelta(hours=-1)])
def test_history_from_before_a_gap_is_not_used(model, shift):
    before, after = (simulate(30, pumps=1, seed=seed) for seed in (1, 2))
    after = after.with_columns(pl.col("time") + shift)
    together = model.score(pl.concat([before, after])).score[30:]
    np.testing.assert_allclose(together, model.score(after).score, 1e-5)


def test_records_with_no_history_keep_the_false_alarm_rate(model):
    strangers = simulate(5000, seed=7).with_columns(asset=pl.int_range(pl.len()))
    assert (
        0
        < model.score(strangers, model.manifest.calibration.threshold(0.05)).is_anomaly.mean()
        < 0.05
    )


def test_assets_past_the_limit_are_scored_with_no_history(model, monkeypatch):
    monkeypatch.setattr(model.aligner, "max_assets", 1)
    plant, history = simulate(50, pumps=2), History()
    scores = model.score(plant, history=history).score
    assert history.assets == ["pump-1"]
    alone = [model.score(plant[row]).score[0] for row in range(1, 100, 2)]
    np.testing.assert_allclose(scores[1::2], alone, 1e-5)


@pytest.mark.parametrize(
    "forms", [{"when": "%d/%m/%Y %H:%M:%S"}, {"Date": "%m/%d/%y", "Time": "%H.%M.%S"}]
)
def test_rows_posted_as_the_logger_wrote_them_keep_their_times(forms, redis, name, tmp_path):
    def logged(plant):
        times = {column: pl.col("time").dt.strftime(form) for column, form in forms.items()}
        return plant.with_columns(**times).drop("time")

    logged(simulate(300, start=datetime(2026, 1, 31))).write_csv(tmp_path / "history.csv")
    model = train(tmp_path / "history.csv", bottleneck=2, steps=50)
    model.save(tmp_path / "m.onnx")
    # Across a midnight and then a gap, on days that could be read either way.
    starts = datetime(2026, 3, 4, 23, 59, 50), datetime(2026, 3, 5, 2)
    plant = pl.concat(simulate(20, seed=start.day, start=start) for start in starts)
    expected = pytest.approx(model.score(plant).score, 1e-4)
    assert model.score(logged(plant)).score == expected
    with Service(redis, name=name, model=tmp_path / "m.onnx") as service:
        for body in (logged(plant).write_json(), logged(plant).write_csv()):
            assert service.post("/v1/score", body).json()["score"] == expected
        service.client.set_threshold(0)
        service.post("/v1/records", logged(plant).write_json())
        service.drained()
        assert [event["score"] for event in service.client.events()] == expected
