import json

import pytest

from latentwatch import LatentwatchError
from latentwatch_service.detector import trial
from tests import graphs
from tests.inprocess import run_async
from tests.records import FAULTY
from tests.rig import ADMIN, Service, wait_for


@pytest.mark.parametrize("nodes", ["SLOW_TO_LOAD", "SLOW_ON_LARGE_BATCHES"])
def test_a_model_that_computes_for_minutes_fails_its_trial(nodes, monkeypatch):
    monkeypatch.setattr(trial, "CPU_SECONDS", 0.7)
    with pytest.raises(LatentwatchError, match=r"trial batch in 0\.7 seconds"):
        run_async(trial.try_model(graphs.with_first_nodes(getattr(graphs, nodes))))


def test_an_upload_that_fails_its_trial_is_not_stored(service):
    content = graphs.with_first_nodes(graphs.HUGE_ON_LARGE_BATCHES)
    reply = service.http.put("/v1/admin/models/shadow", content=content, headers=ADMIN)
    assert reply.status_code == 422
    assert "does not run" in reply.json()["detail"]
    assert service.client.models()["shadow"] is None


def test_a_slow_shadow_that_is_stored_already_does_not_hang_a_restart(redis, name):
    with Service(redis, name=name) as service:
        service.client.upload(graphs.with_first_nodes("altered = Identity(values)"))
        shadow = service.client.models()["shadow"]
        service.stop()
    assert json.loads(redis.client.hget(service.key("state"), "settings"))["shadow"] == shadow
    redis.client.hset(service.key("models"), shadow, graphs.with_first_nodes(graphs.ALWAYS_SLOW))

    with Service(redis, name=name) as service:
        service.client.send(FAULTY)
        assert service.drained()["anomalies"] == 1
        assert "trial batch" in wait_for(lambda: service.problems().get("shadow_failing"))
        with pytest.raises(LatentwatchError, match="trial batch"):
            service.client.promote()
        service.client.upload(None)
        wait_for(lambda: "shadow_failing" not in service.problems())
