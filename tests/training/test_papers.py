import numpy as np
import polars as pl
import pytest

from benchmarks.bottleneck import known_dimension, trefoil
from latentwatch import Model
from latentwatch_training import Recipe, train
from latentwatch_training.pipeline import run_training
from latentwatch_training.search import roc
from latentwatch_training.search.hidden import influence
from tests.rig import Service

FLEET_RECIPE = {
    "scaling": "minmax",
    "activation": "relu",
    "output_activation": "sigmoid",
    "dropout": 0.25,
    "loss": "l1",
    "holdout": 0.3,
    "bottleneck": 2,
    "hidden": 16,
    "score": "reconstruction",
}


def bumps(rows, shape, seed):
    """Images or spectra with one bright spot, anywhere."""
    random = np.random.default_rng(seed)
    axes = np.indices(shape).reshape(len(shape), 1, -1) / np.reshape(shape, (-1, 1, 1))
    distance = ((axes - random.uniform(0.2, 0.8, (len(shape), rows, 1))) ** 2).sum(axis=0)
    return random.normal(np.exp(-distance / 0.03), 0.01).reshape(rows, *shape)


def test_the_trefoil_knot_needs_two_latent_variables():
    knot = trefoil(3000, 0.02, np.random.default_rng(11))
    assert train(knot, bottleneck=(1, 2, 3)).manifest.bottleneck == 2


@pytest.mark.parametrize("gaussian_is_common", [True, False])
def test_whichever_kind_of_row_is_scarce_reconstructs_worse(gaussian_is_common):
    """The fleet paper's experiment: normalised vectors of 24 dimensions, with no labels."""
    random = np.random.default_rng(0)
    gaussian = random.normal(size=(3000, 2)) @ random.normal(size=(2, 24))
    kinds = [random.normal(gaussian + random.normal(size=24), 0.3), random.uniform(size=(3000, 24))]
    kinds = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in kinds]
    common, scarce = kinds if gaussian_is_common else kinds[::-1]
    model = train(np.r_[common, scarce[:60]], steps=600, **FLEET_RECIPE)
    assert roc.auc(model.score(common).score, model.score(scarce).score) > 0.95


def test_the_l1_score_is_the_sum_of_absolute_residuals_on_minmax_scales():
    data = known_dimension(300, 2, 4, "linear", 0.1, np.random.default_rng(0))
    model = train(data, steps=100, **FLEET_RECIPE)
    assert model.manifest.validation_rows == 90
    np.testing.assert_allclose(model.manifest.centre, data.min(axis=0))
    residuals = np.abs(data - model.graph.reconstruct(data)) / np.ptp(data, axis=0)
    assert model.score(data).score == pytest.approx(residuals.sum(axis=1), 1e-4)


def test_pca_is_exported_and_gives_the_textbook_q():
    data = known_dimension(1000, 3, 10, "linear", 0.05, np.random.default_rng(0))
    table = pl.DataFrame(data).with_row_index("time")
    model = train(table, network="pca", score="reconstruction")
    assert (model.manifest.network, model.manifest.bottleneck) == ("pca", 3)
    scaled = (data - model.manifest.centre) / model.manifest.scale
    scaled -= scaled[:700].mean(axis=0)
    rest = np.linalg.svd(scaled[:700])[2][3:]
    np.testing.assert_allclose(model.score(data).score, ((scaled @ rest.T) ** 2).sum(axis=1), 1e-3)


@pytest.mark.parametrize("shape", [(41,), (9, 12)])
def test_a_convolutional_model_is_swept_exported_and_served(shape, redis, name, tmp_path):
    model = train(bumps(600, shape, 0), shape=shape, bottleneck=(1, 3), hidden=(8, 16), steps=200)
    assert model.manifest.network == "conv"
    model.save(tmp_path / "conv.onnx")
    fresh = bumps(100, shape, 1)
    odd = fresh[:1] + np.flip(fresh[:1]) + 0.3
    assert Model.load(tmp_path / "conv.onnx").score(fresh).is_anomaly.mean() < 0.05
    with Service(redis, name=name, model=tmp_path / "conv.onnx") as service:
        service.client.send(odd)
        assert service.drained()["anomalies"] == 1


def test_labelled_anomalies_stay_out_of_training_and_get_their_own_auc():
    data = known_dimension(600, 2, 6, "linear", 0.05, np.random.default_rng(0))
    data[::10, 0] += 50
    table = pl.DataFrame(data).with_columns(state=pl.Series(["fault", *["Normal"] * 9] * 60))
    manifest = train(table, label_column="state", bottleneck=(1, 2), steps=200).manifest
    assert manifest.calibration_rows + manifest.validation_rows == 540
    assert manifest.scale[0] < 2
    assert [point.labelled_auc for point in manifest.sweep] == [1, 1]


def test_the_bottleneck_matters_more_than_width_or_depth_on_a_set_of_known_dimension():
    data = known_dimension(600, 3, 6, "linear", 0.05, np.random.default_rng(0))
    study = run_training(
        data, Recipe(sweep_hidden=True, hidden=(32, 16), bottleneck=(1, 3), steps=400)
    )
    assert {(layers[0], len(layers)) for layers in study.grid} == {
        (width, depth) for width in (16, 32, 64) for depth in (1, 2, 3)
    }
    spans = influence(study.grid)
    assert spans["bottleneck"] > max(spans["width"], spans["depth"])
    assert study.model.manifest.hidden in study.grid
