from latentwatch.simulator import simulate
from latentwatch_training import train
from latentwatch_training.pipeline import run_training
from latentwatch_training.retraining import recent_records
from tests.rig import Service, wait_for


def test_a_model_of_one_machine_that_serves_four_retrains_on_four_series(redis, name, tmp_path):
    one_machine = simulate(300, pumps=1).drop("asset")
    train(one_machine, network="pca", bottleneck=[2]).save(tmp_path / "m.onnx")
    with Service(redis, name=name, model=tmp_path / "m.onnx") as service:
        service.client.send(simulate(300, pumps=4))
        wait_for(lambda: redis.client.xlen(service.key("recent")))
        run = run_training(*recent_records(service.client))
        assert set(run.rows.assets) == {f"pump-{number}" for number in range(1, 5)}
        assert service.client.upload(run.model.content)["shadow"] == run.model.id
