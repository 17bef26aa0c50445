"""Histories as plants really have them: dirty, seasonal, from a fleet, with counters."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from latentwatch import LatentwatchError
from latentwatch.simulator import START, Fault, example_faults, simulate
from latentwatch_training import Recipe, train
from latentwatch_training.data.preprocessing import plan_conditioning
from latentwatch_training.data.rows import select_rows
from latentwatch_training.data.trimming import find_outliers
from latentwatch_training.pipeline import run_training
from latentwatch_training.report.training import write_training_report
from latentwatch_training.report.verdict import give_verdict
from tests.rig import Service

QUICK = {"bottleneck": 2, "steps": 500}


def rates(model):
    """The share of healthy rows that are flagged, and of faulty ones."""
    faults = example_faults(3000)
    plant = simulate(3000, faults=faults, seed=2)
    flags = model.score(plant).is_anomaly
    caught = [flags[plant["asset"] == f.asset][f.start : f.stop].mean() for f in faults]
    return model.score(simulate(5000, seed=1)).is_anomaly.mean(), np.mean(caught)


def linked(rows, seed, start=0, drift=0.0):
    """By the minute: two sensors that share a load, and a third on its own."""
    random, minutes = np.random.default_rng(seed), np.arange(start, start + rows)
    load = random.normal(size=rows)
    columns = {"a": load, "b": 2 * load, "warmth": drift * minutes}
    return pl.DataFrame(
        {n: random.normal(x, 0.1) for n, x in columns.items()} | {"time": 1.7e9 + 60 * minutes}
    )


def test_unlabelled_faults_and_a_sentinel_are_trimmed_and_listed(page, tmp_path):
    faults = [
        Fault("worn bearing", "pump-2", 300, 380),
        Fault("drifting pressure sensor", "pump-3", 1700, 1780),
    ]
    dirty = simulate(2000, faults=faults)
    dirty[4000, "temperature"] = 7999
    study = run_training(dirty, Recipe(**QUICK))
    false_alarms, caught = rates(study.model)
    assert false_alarms <= 0.001
    assert caught > rates(train(simulate(2000), **QUICK))[1] - 0.05
    assert study.model.manifest.scale[4] == pytest.approx(simulate(2000)["temperature"].std(), 0.1)
    assert {period.asset for period in study.trimmed[:2]} == {"pump-2", "pump-3"}
    write_training_report(study, tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    assert "2026-01-01 00:28:" in page.locator("#trimmed").inner_text()
    assert any("false flags a day for each asset" in line for line in give_verdict(study).findings)


def test_what_happens_at_the_same_time_every_day_is_not_trimmed():
    rows = select_rows(linked(10 * 1440, 0), Recipe())
    scores = np.random.default_rng(0).chisquare(3, len(rows.values))
    scores[np.arange(len(scores)) % 1440 < 10] = scores[5000:5020] = 500
    trimmed = np.flatnonzero(find_outliers(rows, scores, ~rows.marked))
    assert set(range(5000, 5020)) <= set(trimmed) <= set(range(4990, 5030))


def test_a_named_missing_value_is_missing_in_training_and_in_scoring():
    history = simulate(500)
    history[list(range(0, 2000, 5)), "flow"] = -200
    model = train(history, missing_values=[-200], **QUICK)
    assert model.manifest.scale[1] < 15
    scores = model.score(history[:2])
    assert (scores.missing, scores.is_anomaly.any()) == ({0: ["flow"]}, False)


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({"start": "2026-01-01 00:01", "until": START + timedelta(seconds=99)}, range(60, 100)),
        (
            {"until": "2026-01-01", "exclude": ["2026-01-01T00:00:20..2026-01-01T00:03:09"]},
            [*range(20), *range(190, 200)],
        ),
        ({"first": 30, "exclude": ["..2026-01-01T00:00:09"]}, range(10, 40)),
    ],
)
def test_the_healthy_period_can_be_chosen(options, seconds):
    rows = select_rows(simulate(200, pumps=2), Recipe(**options))
    assert (rows.seconds - START.timestamp()).tolist() == np.repeat(seconds, 2).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "03/04/2026"}, "cannot read the time"),
        ({"exclude": "x"}, "FROM..UNTIL"),
        ({"start": "2030-01-01"}, "no row lies"),
    ],
)
def test_a_period_that_makes_no_sense_gets_a_message(options, message):
    with pytest.raises(LatentwatchError, match=message):
        select_rows(simulate(50), Recipe(**options))


def test_a_seasonal_sensor_gets_a_trailing_baseline_and_the_others_stay_in_full_view(caplog):
    model = train(linked(6000, 0, drift=0.001), **QUICK)
    assert "own last 4 hours: 'warmth'. That hides slow wear" in caplog.text
    later = linked(3000, 1, start=50_000, drift=0.001)[:3000]
    assert model.score(later).is_anomaly[300:].mean() < 0.002
    step = (pl.int_range(pl.len()) >= 1000) * 3
    scores = model.score(later.with_columns(pl.col("warmth") + step))
    assert scores.is_anomaly[1000:1050].all()
    [[top, *_]] = scores.top_sensors([1010])
    assert (top.name, top.expected) == ("warmth", pytest.approx(later["warmth"][1010], abs=1))
    assert model.score(later.with_columns(pl.col("b") + step)).is_anomaly[1000:].mean() > 0.99


def test_sensors_that_drift_together_keep_their_relation_watched():
    history = linked(6000, 0, drift=0.001).with_columns(
        twin=pl.col("warmth") + np.random.default_rng(1).normal(0, 0.1, 6000)
    )
    drift = plan_conditioning(select_rows(history, Recipe()), Recipe())[0].drift
    assert drift.sensors == ("warmth", "twin")
    np.testing.assert_allclose(np.abs(drift.directions), [[0.707, 0.707]], atol=0.01)


@pytest.mark.parametrize(
    ("baseline", "drift", "window"), [("auto", 0, None), ("off", 1, None), ("30m", 0, 1800)]
)
def test_the_baseline_can_be_set_or_turned_off(baseline, drift, window):
    recipe = Recipe(baseline=baseline)
    plan, _ = plan_conditioning(select_rows(linked(2000, 0, drift=drift / 1000), recipe), recipe)
    assert (plan.drift and plan.drift.seconds) == window


def test_a_new_asset_learns_its_own_baseline_on_the_stream_and_again_after_a_reset(
    redis, name, tmp_path
):
    def unit(number, offset, start=0):
        return linked(100, number, start).with_columns(
            pl.col("warmth") + offset, asset=pl.lit(number)
        )

    fleet = pl.concat(unit(number, number % 7) for number in range(30))
    train(fleet, asset_baseline=20, **QUICK).save(tmp_path / "m.onnx")
    with Service(redis, name=name, model=tmp_path / "m.onnx") as service:

        def flagged(table):
            before = service.drained()["anomalies"]
            service.client.send(table)
            return service.drained()["anomalies"] - before

        assert flagged(unit(99, 4.5)) <= 1
        assert flagged(unit(99, 2, start=10_000)) == 100
        service.client.reset_asset(99)
        assert flagged(unit(99, 2, start=20_000)) <= 1


def test_a_running_total_is_differenced_and_its_resets_raise_nothing(caplog):
    def metered(seed):
        table = linked(2000, seed).with_columns(pl.col("a") + 5)
        return table.with_columns(
            total=pl.col("a").cum_sum().over(pl.int_range(pl.len()) // 700)
            + 1e6 * (pl.int_range(pl.len()) < 700)
        )

    model = train(metered(0), **QUICK)
    assert "step for each row: 'total'" in caplog.text
    later = metered(1)
    flags = model.score(later).is_anomaly
    assert flags.mean() < 0.003
    assert not flags[[700, 701, 1400, 1401]].any()
    scores = model.score(later.with_columns(pl.col("total") + 20 * (pl.int_range(pl.len()) >= 100)))
    assert scores.is_anomaly[100]
    assert scores.top_sensors([100])[0][0].name == "total"


def test_context_explains_the_others_but_is_never_blamed():
    random = np.random.default_rng(0)
    sun = random.uniform(0, 1, 2000)
    farm = pl.DataFrame(
        {"sun": sun} | {f"inverter {n}": random.normal(sun, 0.02) for n in range(4)}
    )
    model = train(farm, context=["sun"], bottleneck=1, steps=500)
    scores = model.score(np.array([[0.8, 0, 0, 0, 0], [9, 1, 1, 1, 1]]))
    assert scores.is_anomaly.tolist() == [True, False]
    [tripped] = scores.top_sensors([0])
    assert "sun" not in {sensor.name for sensor in tripped}
    assert tripped[0].expected == pytest.approx(0.8, abs=0.1)


def test_a_skipped_record_is_no_jump_in_a_running_total():
    def metered(seed):
        table = linked(2000, seed).with_columns(pl.col("a") + 5)
        return table.with_columns(total=pl.col("a").cum_sum())

    model, kept = train(metered(0), **QUICK), np.random.default_rng(0).random(2000) > 0.05
    assert model.score(metered(1).filter(kept)).is_anomaly.mean() < 0.005
