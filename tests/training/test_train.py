import logging

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from latentwatch import LatentwatchError
from latentwatch.simulator import example_faults, simulate
from latentwatch_training import export, train
from tests.rig import ROOT

QUICK = {"bottleneck": [2], "steps": 300, "hidden": [32]}
HISTORY = simulate(600)


def coupled(rows, sensors=4, seed=0):
    random = np.random.default_rng(seed)
    mixing = np.random.default_rng(0).uniform(0.5, 1, (1, sensors))
    return random.uniform(-1, 1, (rows, 1)) @ mixing + random.normal(0, 0.02, (rows, sensors))


def test_the_plant_gets_its_true_size_its_faults_found_and_few_false_alarms():
    model = train(simulate(2000), false_alarm_rate=0.01, steps=800)
    assert model.manifest.bottleneck == 2
    assert model.score(simulate(5000, seed=1)).is_anomaly.mean() < 0.015
    faults = example_faults(1000)
    plant = simulate(1000, faults=faults, seed=2)
    flags = model.score(plant).is_anomaly
    for fault in faults:
        assert flags[plant["asset"] == fault.asset][fault.start : fault.stop].mean() > 0.85


def test_a_seed_gives_the_same_file_and_leaves_the_callers_random_state_alone():
    state = torch.get_rng_state()
    first, again, other = (train(HISTORY, seed=seed, **QUICK).content for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())
    assert str(ROOT).encode() not in first


def test_huge_tiny_and_constant_sensors_are_all_watched():
    def odd(values):
        return np.c_[
            1e9 + values[:, 0], 1e-6 * values[:, 1], values[:, 2:], np.full(len(values), 7.0)
        ]

    model = train(odd(coupled(1000)), **QUICK | {"bottleneck": 1})
    assert model.score(odd(coupled(1000, seed=1))).is_anomaly.mean() < 0.01
    moved = odd(np.zeros((3, 4)))
    moved[[0, 1, 2], [0, 1, 4]] += [0.7, 0.7e-6, 0.01]
    assert model.score(moved).is_anomaly.all()
    assert [top[0].name for top in model.score(moved).top_sensors(range(3))] == [
        "sensor_0",
        "sensor_1",
        "sensor_4",
    ]


def test_sixty_rows_of_two_sensors_with_duplicates_give_a_model():
    values = np.repeat(coupled(20, sensors=2), 3, axis=0)
    model = train(values, steps=300)
    assert not model.score(values).is_anomaly.any()
    assert model.score(np.array([0.7, -0.7])).is_anomaly.all()


def test_what_is_left_out_is_left_out_with_a_notice(caplog):
    frame = pd.DataFrame(coupled(200), columns=list("abcd"))
    frame = frame.assign(line=range(200), anomaly=0, site="north", id=7, empty=np.nan)
    frame.index = pd.date_range("2026-01-01", periods=200, freq="min", tz="Europe/Rome")
    frame["b"] = frame["b"].astype(object)
    frame.iloc[5, 1] = "Bad"
    with caplog.at_level(logging.WARNING):
        manifest = train(frame, **QUICK).manifest
    assert (manifest.sensors, manifest.time_column) == (tuple("abcd"), "time")
    assert manifest.calibration_rows + manifest.validation_rows == 200
    for notice in ("'line': counts the rows", "'anomaly': looks like a label", "'site': text"):
        assert notice in caplog.text
    assert "1 missing readings from the others, most of them in 'b' (such as 'Bad')" in caplog.text


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (HISTORY.select("time", "flow"), {}, "at least two"),
        (HISTORY.head(10), {}, "only 10 rows"),
        (np.ones((100, 3)), {}, "every sensor is constant"),
        (HISTORY.rename({"flow": "body"}), {}, "'body'"),
        (HISTORY, {"ignore": "flwo"}, "no column 'flwo'"),
        (HISTORY, {"false_alarm_rate": 0}, "false-alarm rate"),
        (HISTORY, {"bottleneck": [0]}, "bottleneck"),
        (HISTORY, {"score": "best"}, "auto, reconstruction"),
    ],
)
def test_what_cannot_give_a_model_gets_a_message(data, options, message):
    with pytest.raises(LatentwatchError, match=message):
        train(data, **options)


def test_an_export_that_differs_from_torch_is_not_written(monkeypatch):
    to_graph = export.to_graph

    def drifting(scorer):
        graph = to_graph(scorer)
        scorer.gain *= 1.1
        return graph

    monkeypatch.setattr(export, "to_graph", drifting)
    with pytest.raises(LatentwatchError, match="differ from torch"):
        train(HISTORY, **QUICK)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")
def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(LatentwatchError, match="CUDA cannot be used"):
        train(HISTORY, device="cuda")


@pytest.mark.gpu
def test_training_on_a_gpu_repeats_exactly():
    first, again = (train(HISTORY, device="cuda", steps=300) for _ in range(2))
    assert first.content == again.content


def test_tennessee_eastman_faults_are_found(public_data):
    runs = pl.read_parquet(public_data / "tep" / "tep.parquet")
    model = train(runs.filter(run="train"), false_alarm_rate=0.01)
    assert model.score(runs.filter(run="normal")).is_anomaly.mean() < 0.02
    assert model.score(runs.filter(run="fault_19")).is_anomaly[160:].mean() > 0.8


def test_the_time_of_a_long_table_is_no_sensor_whatever_its_name():
    plant = simulate(300, pumps=1).drop("time", "asset").with_columns(SECONDS=pl.int_range(300) / 2)
    model = train(plant.unpivot(index="SECONDS"), bottleneck=2, steps=50)
    assert (model.manifest.time_column, len(model.sensors)) == ("SECONDS", 6)
