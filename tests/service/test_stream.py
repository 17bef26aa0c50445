import json
import signal

import pytest

from latentwatch.simulator import example_faults, simulate
from tests.records import FAULTY, HEALTHY, numbered
from tests.rig import ADMIN_TOKEN, RedisServer, Service, bodies, wait_for


def test_pairs_bodies_and_blocks_are_scored_alike_and_in_order(service, redis):
    records = service.key("records")
    with redis.client.pipeline() as together:
        together.xadd(records, FAULTY | {"id": "pairs"})
        together.xadd(records, {"topic": "x", "body": json.dumps(FAULTY | {"id": "body"})})
        together.xadd(records, {"body": json.dumps([HEALTHY, FAULTY | {"id": "array"}])})
        together.execute()
    service.post("/v1/records", FAULTY | {"id": "block"})
    service.drained()
    events = bodies(redis, service.key("anomalies"))
    assert [event["id"] for event in events] == ["pairs", "body", "array", "block"]
    assert len({round(event["reconstruction_error"], 2) for event in events}) == 1
    assert len({event["event_id"] for event in events}) == 4
    wait_for(lambda: redis.client.xlen(records) == 0)


@pytest.mark.parametrize(
    ("fields", "reason", "original"),
    [
        (HEALTHY | {"id": "x" * 257}, "at most 256 characters", '"id": "xxx'),
        ({"body": b"\x00LWS{"}, "control message is damaged", "LWS{"),
        ({"speed": "1"}, "no value for 'flow'", '{"speed": "1"}'),
        ({"body": "{nonsense"}, "not JSON", "{nonsense"),
        ({"body": b"\xff\xfe"}, "not JSON", r"\xff\xfe"),
        ({"body": b"\x00LW1junk"}, "block is damaged", "junk"),
        ({"body": json.dumps([HEALTHY, {"x": 1}])}, "no value", '{"x": 1}'),
    ],
)
def test_a_bad_entry_becomes_a_dead_letter_and_the_next_is_scored(
    service, redis, fields, reason, original
):
    with redis.client.pipeline() as together:
        for entry in (FAULTY, fields, FAULTY):
            together.xadd(service.key("records"), entry)
        together.execute()
    service.drained()
    [letter] = wait_for(lambda: list(service.client.dead_letters()))
    assert reason in letter["reason"]
    assert original in letter["original"]
    assert len(list(service.client.events())) == 2


def test_entries_from_before_the_first_start_are_scored(redis, name):
    redis.client.xadd(f"latentwatch:{{{name}}}:records", FAULTY)
    with Service(redis, name=name) as service:
        assert service.drained()["anomalies"] == 1


def test_a_kill_while_scoring_loses_no_record_and_no_history_and_repeats_nothing(tmp_path, model):
    plant = simulate(1000, pumps=200, faults=example_faults(1000), seed=6).with_row_index("id")
    for quarter in plant.iter_slices(len(plant) // 4):
        with Service(None, "--data-dir", tmp_path, "--admin-token", ADMIN_TOKEN) as service:
            service.client.set_threshold(1.4)  # so low that events show what history does to scores
            service.client.send(quarter)
            service.stop(signal.SIGKILL)
    with Service(None, "--data-dir", tmp_path, "--admin-token", ADMIN_TOKEN) as service:
        assert service.drained()["records_scored"] == len(plant)
        offline, events = model.score(plant, 1.4), list(service.client.events())
        assert [event["id"] for event in events] == plant["id"].filter(offline.is_anomaly).to_list()
        assert [event["score"] for event in events] == pytest.approx(
            offline.score[offline.is_anomaly], 1e-5
        )


def test_the_service_outlasts_a_redis_that_comes_back_empty():
    with RedisServer('save ""') as redis, Service(redis) as service:
        service.client.set_threshold(0.5)
        redis.kill()
        assert service.http.get("/readyz").status_code == 503
        assert service.http.get("/healthz").status_code == 200
        assert service.metric("redis_up") == 0
        refused = service.post("/v1/records", FAULTY)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert service.post("/v1/score", FAULTY).json()["is_anomaly"] == [True]

        redis.start()
        wait_for(lambda: service.http.get("/readyz").status_code == 200)
        service.client.send(numbered(FAULTY, 3))
        service.drained()
        assert [event["threshold"] for event in service.client.events()] == [0.5] * 3
        assert "restoring" in service.log
