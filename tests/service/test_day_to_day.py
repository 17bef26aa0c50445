import json
import signal
import threading
import time

import polars as pl
import pytest

from latentwatch import LatentwatchError
from latentwatch.simulator import Fault, simulate
from latentwatch_training import train
from tests.records import FAULTY, HEALTHY, numbered
from tests.rig import ADMIN, ADMIN_TOKEN, Service, bodies, run, wait_for
from tests.variants import variant

WORN = simulate(900, faults=[Fault("worn bearing", "pump-2", 300, 600)], seed=4)


@pytest.fixture(scope="module")
def other():
    return train(
        simulate(600, seed=9).select(pl.all().exclude("flow"), "flow"), bottleneck=2, steps=300
    )


def test_an_incident_opens_and_closes_once_across_a_kill_and_a_new_threshold(redis, name):
    with Service(redis, name=name) as service:
        service.client.send(WORN[:1800])
        assert service.drained()["open_incidents"] == service.metric("open_incidents") == 1
        service.stop(signal.SIGKILL)
    redis.client.delete(service.key("replicas"), service.key("lease:0"))  # spare the wait
    with Service(redis, name=name) as service:
        service.client.set_threshold(false_alarm_rate=0.0001)
        assert [x["asset"] for x in service.http.get("/v1/incidents/open").json()] == ["pump-2"]
        service.client.send(WORN[1800:])
        assert service.drained()["open_incidents"] == 0
        opened, closed = bodies(redis, service.key("incidents"))
        assert (opened["state"], closed["state"], closed["kind"]) == ("opened", "closed", "anomaly")
        assert closed["peak"] == max(event["score"] for event in service.client.events())
        lines = run("tail", "--incidents", "--no-follow", "--url", service.url).stdout
        assert "pump-2  anomaly closed  vibration" in lines


def test_an_asset_with_a_very_long_number_gets_its_incident(service):
    service.client.send([FAULTY | {"asset": 10**20}] * 3)
    assert wait_for(
        lambda: service.http.get("/v1/incidents/open", params={"limit": 1000}).text.count(
            str(10**20)
        )
    )


def test_a_live_asset_that_goes_quiet_is_an_incident_but_a_finished_replay_is_not(redis, name):
    with Service(redis, name=name) as service:
        assert service.client.set_rules(silent_seconds=1.5)["on_delay"] == 3
        with pytest.raises(LatentwatchError, match="on_delay"):
            service.client.set_rules(on_delay=0)
        service.client.send(simulate(20))
        service.client.send(HEALTHY | {"asset": "untimed"})
        service.client.send(HEALTHY | {"asset": "live", "time": time.time()})
        wait_for(lambda: service.status()["open_incidents"])
        service.client.send(HEALTHY | {"asset": "live", "time": time.time()})
        service.drained()
        seen = [(x["asset"], x["kind"], x["state"]) for x in service.client.incidents()]
        assert seen == [("live", "silent", "opened"), ("live", "silent", "closed")]


def test_drift_names_the_sensor_in_status_and_metrics(redis, name):
    with Service(redis, name=name) as service:
        service.client.send(simulate(100))
        assert not wait_for(lambda: service.status()["drift"])["drifted"]
        service.client.send(simulate(3000).with_columns(pl.col("temperature") + 30))
        [sensor] = wait_for(lambda: service.status()["drift"]["sensors"])
        assert (sensor["name"], sensor["shift"] > 1) == ("temperature", True)
        assert service.metric("drifted") == 1
        assert 'sensor="temperature"' in service.http.get("/metrics").text


def test_a_model_goes_from_shadow_to_active_and_back_on_every_replica(redis, name, model, other):
    def replica():
        return Service(redis, "--partitions", 2, name=name)

    plant = WORN.with_row_index("id")
    with replica() as a, replica() as b:
        wait_for(lambda: b.status()["partitions_here"] == [1 - a.status()["partitions_here"][0]])
        a.client.upload(other.content)
        a.client.send(plant)
        anomalies = a.drained()["anomalies"]
        flagged = b.client.models()["flagged"]
        assert sum(flagged.values()) == len(plant)
        assert flagged["by_both"] + flagged["by_active"] == anomalies
        assert flagged["by_both"] + flagged["by_shadow"] == other.score(plant).is_anomaly.sum()

        sender = threading.Thread(target=lambda: [a.client.send(x) for x in numbered(FAULTY, 300)])
        sender.start()
        assert b.client.promote() == {
            "active": other.id,
            "previous": model.id,
            "shadow": None,
            "flagged": None,
        }
        sender.join()
        assert a.drained()["records_scored"] == len(plant) + 300
        events = list(a.client.events(last=300))
        assert [event["id"] for event in events] == list(range(300))
        assert events[-1]["model"] == other.id
        assert (a.stop(), b.stop()) == (0, 0)
    with replica() as restarted:
        assert restarted.status()["model"] == other.id
        assert restarted.client.roll_back()["active"] == model.id


def test_a_damaged_or_incompatible_upload_is_refused_and_the_active_model_stays(
    service, model, other
):
    renamed = variant(sensors=tuple(name.replace("flow", "rate") for name in model.sensors))
    for content, why in ((other.content[:-99], "damaged"), (renamed, "columns 'flow'")):
        with pytest.raises(LatentwatchError, match=why):
            service.client.upload(content)
    assert service.http.post("/v1/admin/models/promote", headers=ADMIN).status_code == 422
    assert (service.status()["model"], service.status()["shadow"]) == (model.id, None)


def test_retrain_learns_the_new_normal_from_flagged_records_and_promotes_nothing(
    redis, name, other, tmp_path
):
    other.save(tmp_path / "m.onnx")
    with Service(redis, name=name, model=tmp_path / "m.onnx") as service:
        warmer = pl.col("temperature") + 10
        service.client.send(WORN.with_columns(warmer))
        wait_for(lambda: redis.client.xlen(service.key("recent")) and service.status()["drift"])
        env = {"LATENTWATCH_URL": service.url, "LATENTWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
        result = run("retrain", "--exclude", "2026-01-01 00:05..2026-01-01 00:10", env=env)
        assert "Kept the 2,396 of 3,600 rows" in result.stderr
        assert f"active: {other.id}" in result.stdout
        service.client.send(simulate(250, seed=3).with_columns(warmer))
        service.drained()
        assert "the active model flagged 1,000" in run("model", env=env).stdout
        assert service.client.models()["flagged"]["by_both"] < 10
        assert f"previous: {other.id}" in run("model", "promote", env=env).stdout
        assert json.loads(run("rules", "off_delay=7", env=env).stdout)["off_delay"] == 7
