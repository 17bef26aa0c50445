import shutil

import numpy as np
import pytest

from latentwatch import LatentwatchError, Model
from latentwatch.model import cuda, runtime
from latentwatch.model.cuda import BoundSession
from latentwatch.simulator import example_faults, simulate
from tests.rig import PUMPS

no_gpu = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine with no GPU")
has_provider = pytest.mark.skipif(
    runtime.CUDA not in runtime.onnxruntime.get_available_providers(), reason="CPU-only wheel"
)


@no_gpu
def test_auto_takes_the_cpu_and_says_why():
    chosen = Model.load(PUMPS).runtime
    assert chosen.device == "cpu"
    assert chosen.reason.startswith("CUDA cannot be used")


@no_gpu
@has_provider
@pytest.mark.parametrize(
    ("found", "message"),
    [
        (lambda library: False, "libcuda.so.1 was not found"),
        (lambda library: "cublas.so" not in library, "libcublas.so.13 not found"),
        # Here ONNX Runtime really is asked for CUDA, and really falls back to the CPU.
        (lambda library: True, "CUDA cannot be used"),
    ],
)
def test_cuda_that_cannot_load_is_an_error_and_never_a_quiet_cpu(monkeypatch, found, message):
    monkeypatch.setattr(runtime, "_loads", found)
    with pytest.raises(LatentwatchError, match=message):
        Model.load(PUMPS, "cuda")


@pytest.mark.gpu
def test_cuda_loads_with_tf32_off():
    session = Model.load(PUMPS, "cuda").runtime.session
    assert session.get_providers()[0] == runtime.CUDA
    assert session.get_provider_options()[runtime.CUDA]["use_tf32"] == "0"


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7, 1000, 70_000])
def test_cuda_agrees_with_the_cpu(model, rows):
    plant = simulate(20_000, faults=example_faults(20_000), seed=1).head(rows)
    on_gpu = Model.load(PUMPS, "cuda").score(plant).score
    # Far below the threshold a score is mostly rounding, so the margin is a share of that.
    np.testing.assert_allclose(on_gpu, model.score(plant).score, 1e-4, 1e-5 * model.threshold)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bound_and_padded_runs_give_what_plain_ones_do(model, device):
    session = BoundSession(Model.load(PUMPS, device).runtime.session, device, model.graph.centre)
    values = simulate(1000).select(model.sensors).to_numpy(order="c")
    past = np.random.default_rng(0).random(values.shape, np.float32)
    outputs = ["reconstruction", "relation", "forecast_worst"]
    feeds = [
        {"values": values[:rows]} | dict.fromkeys(others, past[:rows])
        for rows, others in [
            (256, ["fast", "slow", "roughness"]),
            (1, []),
            (257, ["uncertainty"]),
            (4000, []),
            (200, []),
        ]
    ]
    for own, result in [(own, session.run(outputs, own)) for own in feeds]:
        for got, plain in zip(result, model.runtime.session.run(outputs, own), strict=True):
            np.testing.assert_allclose(got, plain, 1e-4, 1e-4)


def test_a_device_takes_batches_only_from_the_size_at_which_it_wins(model, monkeypatch):
    def seconds(run, _, batch):
        return len(batch["values"]) if run is None else 3000

    monkeypatch.setattr(cuda, "_seconds", seconds)
    session = BoundSession(model.runtime.session, "cpu", model.graph.centre)
    assert session.break_even_rows(None, []) == 3000


@pytest.fixture
def cuda_without_kernels(monkeypatch):
    def run(*_):
        raise RuntimeError("CUDA failure 209: no kernel image is available")

    monkeypatch.setattr(runtime, "_open_cuda", lambda content: runtime.open_cpu(content).session)
    monkeypatch.setattr(BoundSession, "run", run)


def test_auto_takes_the_cpu_when_cuda_opens_but_cannot_run(cuda_without_kernels, model):
    loaded, plant = Model.load(PUMPS), simulate(100)
    assert loaded.runtime.device == "cpu"
    assert "no kernel image" in loaded.runtime.reason
    assert loaded.score(plant).score.tolist() == model.score(plant).score.tolist()


def test_cuda_that_opens_but_cannot_run_is_an_error_when_asked_for(cuda_without_kernels):
    with pytest.raises(LatentwatchError, match=r"no kernel image.*--device cpu"):
        Model.load(PUMPS, "cuda")
