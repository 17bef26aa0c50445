import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest

from latentwatch import LatentwatchError, Model
from latentwatch.model.manifest import MANIFEST_KEY
from latentwatch.simulator import example_faults, simulate
from tests.records import HEALTHY, SENSORS
from tests.rig import PUMPS

PLANT = simulate(300, faults=example_faults(300), seed=3)


def test_pandas_polars_and_numpy_give_the_same_scores(model):
    table = PLANT.filter(asset="pump-1").select(SENSORS)
    expected = model.score(table).score
    reordered = pd.DataFrame(table.select(reversed(SENSORS)).to_dict(as_series=False))
    for data in (reordered, reordered.astype(str), table.lazy(), table.to_numpy()):
        np.testing.assert_allclose(model.score(data)["score"], expected, rtol=1e-5)


def test_the_error_does_not_depend_on_the_size_of_the_batch(model):
    values = PLANT.select(SENSORS).to_numpy()[:200]
    alone = [model.score(row).reconstruction_error[0] for row in values]
    threaded = model.score(np.tile(values, (1000, 1))).reconstruction_error
    np.testing.assert_allclose(threaded, np.tile(alone, 1000), rtol=1e-5)


def test_a_saved_model_scores_the_same(model, tmp_path):
    model.save(tmp_path / "new" / "copy.onnx")
    loaded = Model.load(tmp_path / "new" / "copy.onnx", "cpu")
    assert loaded.id == model.id
    assert np.array_equal(loaded.score(PLANT).score, model.score(PLANT).score)


@pytest.mark.parametrize("reading", [math.inf, -math.inf, 1e39, -1e308, 1e30])
def test_a_broken_reading_is_flagged_with_a_finite_score(model, reading):
    scores = model.score(pl.DataFrame([HEALTHY, HEALTHY | {"flow": reading}, HEALTHY]), 1e37)
    assert scores.is_anomaly.tolist() == [False, True, False]
    assert np.isfinite(scores.score).all()


def test_a_gap_is_estimated_and_named_but_a_row_with_too_little_has_no_verdict(model):
    table = pl.DataFrame([HEALTHY, HEALTHY, {"flow": 50, "speed": 2500}])
    rows = (
        model.score(table.with_columns(flow=pl.Series([None, "Bad", "50"]))).to_polars().to_dicts()
    )
    assert [row["is_anomaly"] for row in rows] == [False, False, None]
    assert [row["missing"] for row in rows] == ["flow", "flow", None]
    assert "a score needs 3 of the 6 sensors" in rows[2]["rejected"]


@pytest.mark.parametrize("fault", [False, True])
def test_a_tenth_of_the_cells_missing_barely_changes_the_verdicts(model, fault):
    plant = (
        simulate(20_000, pumps=1, faults=example_faults(20_000)[:fault], seed=8)
        .select(SENSORS)
        .to_numpy()
    )
    threshold = model.manifest.calibration.threshold(0.01)
    damaged = np.where(np.random.default_rng(0).random(plant.shape) < 0.1, np.nan, plant)
    whole, holed = (model.score(values, threshold).is_anomaly.mean() for values in (plant, damaged))
    assert 0.9 * whole * fault <= holed <= max(2 * whole, 0.01)


def test_a_sensor_pushed_far_off_is_named_first(model):
    values = simulate(1000, pumps=1, seed=8).select(SENSORS).to_numpy(writable=True)
    random, rows = np.random.default_rng(0), np.arange(0, 1000, 5)
    places = random.integers(0, 6, len(rows))
    values[rows, places] += random.choice([-6, 6], len(rows)) * values.std(axis=0)[places]
    named = [top[0].name for top in model.score(values).top_sensors(rows)]
    assert np.mean(named == np.array(SENSORS)[places]) >= 0.95


def test_no_rows_give_no_scores(model):
    assert len(model.score(PLANT.head(0))) == 0


@pytest.mark.parametrize(
    ("data", "message"),
    [(PLANT.drop("flow"), "no column 'flow'"), (np.ones((3, 2)), "needs 6"), (7, "cannot read")],
)
def test_data_of_the_wrong_shape_is_refused(model, data, message):
    with pytest.raises(LatentwatchError, match=message):
        model.score(data)


@pytest.mark.parametrize("threshold", [-1, math.nan, math.inf])
def test_a_threshold_must_be_finite_and_not_negative(model, threshold):
    with pytest.raises(LatentwatchError, match="threshold"):
        model.score(PLANT, threshold)


def test_damage_anywhere_in_the_file_is_noticed(model):
    for place in range(0, len(model.content), len(model.content) // 25):
        flipped = bytearray(model.content)
        flipped[place] ^= 0x10
        for content in (flipped, model.content[:place]):
            with pytest.raises(LatentwatchError, match="cannot load"):
                Model(bytes(content), "cpu")


def test_a_newer_format_asks_for_an_upgrade(model):
    graph = onnx.load_from_string(model.content)
    onnx.helper.set_model_props(graph, {MANIFEST_KEY: json.dumps({"format": 99})})
    with pytest.raises(LatentwatchError, match=r"format 99.*upgrade"):
        Model(graph.SerializeToString(), "cpu")


def test_scoring_and_serving_need_no_torch_and_send_no_telemetry():
    program = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY")
sys.modules["torch"] = sys.modules["onnx"] = None
import numpy, latentwatch_service.main, latentwatch_cli.main
from latentwatch import Model
scores = Model.load({str(PUMPS)!r}).score(numpy.ones((2, 6)))
print(len(scores), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 1\n"


def test_frames_score_alike_with_nullable_columns_decimal_commas_or_a_long_layout(model):
    plant = simulate(30, pumps=1)
    plant[0, "flow"] = None
    expected = pytest.approx(model.score(plant).score)
    assert model.score(plant.to_pandas().convert_dtypes()).score == expected
    with_commas = plant.with_columns(pl.col("pressure").cast(pl.String).str.replace(r"\.", ","))
    assert model.score(with_commas).score == expected
    assert model.score(plant.unpivot(index=["time", "asset"])).score == expected
