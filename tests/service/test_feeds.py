"""Partial, repeated and late records on the stream."""

import json
import signal

import numpy as np
import polars as pl
import pytest

from latentwatch import Client
from latentwatch.simulator import Fault, simulate
from tests.deliveries import DELIVERIES, in_seconds
from tests.records import SENSORS
from tests.rig import Service, wait_for
from tests.variants import variant

PLANT = in_seconds(
    simulate(900, pumps=1, seed=7, faults=[Fault("worn bearing", "pump-1", 150, 250)])
)


def readings(table):
    long = table.unpivot(index=["time", "asset"], variable_name="sensor").drop_nulls()
    return long.sort("time", maintain_order=True).to_dicts()


def test_every_delivery_gives_the_one_incident(redis, name):
    with Service(redis, name=name) as service:
        for way, deliver in DELIVERIES.items():
            records = deliver(PLANT, 1.0, np.random.default_rng(0)).with_columns(asset=pl.lit(way))
            sent = [{k: v for k, v in x.items() if v is not None} for x in records.to_dicts()]
            assert service.client.send(sent).accepted == len(sent)
        status = service.drained()
        entries = [
            (x["asset"], x["state"], x["top_sensors"][0]["name"])
            for x in service.client.incidents()
        ]
        assert entries == [
            (x, state, "vibration") for x in DELIVERIES for state in ("opened", "closed")
        ]
        assert (status["repeats"], status["dead_letters"], status["period"]) == (len(PLANT), 0, 1)
        wait_for(lambda: service.metric("records_repeated_total") == len(PLANT))
        assert status["late"] > 0
        assert len([x for x in service.client.events() if x["asset"] == "all twice"]) == len(
            [x for x in service.client.events() if x["asset"] == "whole"]
        )


def test_a_row_that_a_kill_cuts_in_two_is_scored_once_and_whole(redis, name, model):
    slow = PLANT[:20].with_columns(
        time=1.7e9 + 60 * pl.int_range(20)
    )  # so that a row waits for longer
    tags, direct = readings(slow), Client(redis_url=redis.url, detector=name)
    with Service(redis, name=name) as service, direct:
        service.client.set_threshold(0)
        service.client.send(tags[:33])
        wait_for(lambda: not redis.client.xlen(service.key("records")))  # a checkpoint has them
        direct.send(tags[33:63])
        service.stop(signal.SIGKILL)
        direct.send(tags[63:])
    redis.client.delete(service.key("replicas"), service.key("lease:0"))
    with Service(redis, name=name) as service:
        service.drained()
        events = list(service.client.events())
    assert [x["score"] for x in events] == pytest.approx(model.score(slow).score, 1e-4)
    assert len({x["event_id"] for x in events}) == 20


def test_an_unfinished_row_is_scored_after_a_short_wait_with_the_held_values(service, model):
    service.client.set_threshold(0)
    reply = service.post("/v1/records", readings(PLANT[:4])[:-2]).json()
    assert reply == {"accepted": 22, "rejected": []}
    wait_for(lambda: len(list(service.client.events())) == 4)
    events = list(service.client.events())
    assert [x["time"] for x in events] == PLANT["time"][:4].to_list()
    assert [x["score"] for x in events[:3]] == pytest.approx(model.score(PLANT[:3]).score, 1e-4)
    assert "missing" not in events[3]


def test_tags_with_no_time_go_by_their_arrival(service, redis, model):
    service.client.set_threshold(0)
    for sensor in SENSORS:
        entry = {"asset": "pump-1", "sensor": sensor.upper(), "value": PLANT[sensor][0]}
        redis.client.xadd(service.key("records"), entry)
    service.drained()
    assert [x["score"] for x in service.client.events()] == pytest.approx(
        model.score(PLANT[0]).score, 1e-4
    )


def test_the_score_route_merges_the_tags_of_its_own_request(service, model):
    reply = service.post("/v1/score", readings(PLANT[:5])).json()
    assert reply["score"] == pytest.approx(model.score(PLANT[:5]).score.repeat(6), 1e-4)
    assert "missing" not in reply


def test_a_reset_or_a_new_model_loses_no_row_that_waits(redis, name):
    with Service(redis, name=name) as service:
        service.client.set_threshold(0)
        service.client.send(readings(PLANT[:3])[:-1])
        service.client.reset_asset("pump-1")
        assert service.drained()["records_scored"] == 3
        service.client.send(readings(PLANT[:3]))
        service.client.upload(variant(seed=99))
        service.client.promote()
        service.client.send([x for x in readings(PLANT[3:6]) if x["sensor"] == "flow"])
        wait_for(lambda: service.status()["records_scored"] == 9)
        assert service.status()["dead_letters"] == 0


def test_a_reset_makes_a_dead_letter_of_a_stray_that_waits(redis, name):
    with Service(redis, name=name) as service:
        service.client.send([*readings(PLANT[:3]), readings(PLANT[-1])[0]])
        service.client.reset_asset("pump-1")
        assert "far from" in service.problem("dead_letters")
        assert (service.status()["dead_letters"], service.status()["late"]) == (1, 1)


def test_a_model_of_other_sensors_makes_a_dead_letter_of_a_stray_that_waits(redis, name, tmp_path):
    (other := tmp_path / "other.onnx").write_bytes(variant(sensors=tuple("abcdef")))
    with Service(redis, name=name) as service:
        service.client.send([*readings(PLANT[:3]), readings(PLANT[-1])[0]])
        service.drained()
        service.stop()
    with Service(redis, "--replace-sensors", name=name, model=other) as service:
        assert "far from" in service.problem("dead_letters")
        [letter] = service.client.dead_letters()
        assert json.loads(letter["original"])["speed"] == PLANT["speed"][-1]


def test_records_that_keep_coming_out_of_order_are_a_problem(redis, name):
    with Service(redis, name=name) as service:
        service.client.send(PLANT[:20].reverse().to_dicts())
        assert (service.drained()["records_scored"], service.status()["late"]) == (20, 19)
        wait_for(lambda: "times_out_of_order" in service.problems())
