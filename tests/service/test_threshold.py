import pytest

from latentwatch import Model
from tests.records import FAULTY, HEALTHY
from tests.rig import ADMIN, Service, bodies, wait_for
from tests.variants import variant

PATH = "/v1/admin/threshold"


def test_each_record_is_judged_by_the_threshold_set_just_before_it(service, redis):
    for number in range(20):
        reply = service.http.put(PATH, json={"threshold": 1e30 * (number % 2)}, headers=ADMIN)
        assert reply.json()["threshold"] == 1e30 * (number % 2)
        service.post("/v1/records", HEALTHY | {"id": number})
        service.drained()
    assert [event["id"] for event in service.client.events()] == list(range(0, 20, 2))
    assert service.post("/v1/score", FAULTY).json()["is_anomaly"] == [False]
    assert (
        bodies(redis, service.key("audit"))[-1].items()
        >= {"threshold": 1e30, "by": "127.0.0.1"}.items()
    )


def test_a_rarer_false_alarm_rate_raises_the_threshold(service, model):
    rates = (0.1, model.manifest.false_alarm_rate, 1e-5)
    low, same, high = (service.client.set_threshold(false_alarm_rate=rate) for rate in rates)
    assert low < same == model.threshold < high
    assert service.http.get(PATH, headers=ADMIN).json() == {
        "threshold": high,
        "false_alarm_rate": 1e-5,
    }


@pytest.mark.parametrize(
    "body",
    [
        '{"threshold": -1}',
        '{"threshold": NaN}',
        '{"threshold": 1e999}',
        '{"threshold": true}',
        '{"false_alarm_rate": 2}',
        '{"threshold": 1, "false_alarm_rate": 0.1}',
        "{}",
        "3",
        "{",
    ],
)
def test_a_bad_threshold_is_refused_and_changes_nothing(service, model, body):
    reply = service.http.put(PATH, content=body, headers=ADMIN)
    assert reply.status_code == 422
    assert isinstance(reply.json()["detail"], str)
    assert service.client.threshold() == model.threshold


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}]
)
def test_the_admin_routes_need_their_token(service, model, headers):
    assert service.http.get(PATH, headers=headers).status_code == 401
    assert service.http.put(PATH, json={"threshold": 9}, headers=headers).status_code == 401
    assert service.client.threshold() == model.threshold


def test_a_number_belongs_to_its_model_and_a_rate_carries_over(redis, name, tmp_path):
    other = Model(variant(seed=1), "cpu")
    other.save(tmp_path / "other.onnx")
    with Service(redis, name=name) as first:
        first.client.set_threshold(false_alarm_rate=0.05)
        first.client.set_threshold(7)
        assert first.stop() == 0
    with Service(redis, name=name) as restarted:
        assert restarted.client.threshold() == 7
        with Service(redis, name=name, model=tmp_path / "other.onnx") as updated:
            expected = other.manifest.calibration.threshold(0.05)
            assert updated.client.threshold() == expected
            wait_for(lambda: restarted.post("/v1/score", HEALTHY).json()["threshold"] == expected)
            assert restarted.status()["model"] == other.id
