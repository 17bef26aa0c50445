import signal
import time

import numpy as np
import polars as pl
import pytest

from latentwatch import Client, Model
from latentwatch.incidents.types import Rules
from latentwatch.simulator import simulate
from tests.inprocess import kinds, until, with_worker
from tests.records import FAULTY, HEALTHY
from tests.rig import PUMPS, RedisServer, Service, bodies, wait_for
from tests.variants import variant

FLEET = [f"pump-{number}" for number in range(12)]
CALM = simulate(80, pumps=1, seed=4).drop("time", "asset").to_dicts()


def saved(service, redis):
    service.drained()
    wait_for(lambda: not redis.client.xlen(service.key("records")))


def kill(service, redis):
    service.stop(signal.SIGKILL)
    redis.client.delete(service.key("replicas"), *redis.client.keys(service.key("lease:*")))


def test_checkpoints_cost_what_changed_and_no_value_grows_with_the_assets():
    fleet = pl.select(asset=pl.format("{}" + "x" * 240, pl.int_range(30_000)), **HEALTHY)
    with RedisServer('save ""', "proto-max-bulk-len 2mb") as redis, Service(redis) as service:
        service.client.upload(variant(seed=1))
        service.client.send(fleet)
        saved(service, redis)
        costs = []
        for row in range(3):
            before = redis.client.info("stats")["total_net_input_bytes"]
            service.client.send(fleet[row])
            time.sleep(0.1)  # polling is traffic too
            saved(service, redis)
            costs.append(redis.client.info("stats")["total_net_input_bytes"] - before)
        assert np.median(costs) < 100_000  # the whole state is 30 MB
        assert service.problems() == {}


def test_an_unreadable_checkpoint_is_set_aside_and_its_incidents_do_not_stay_open(redis, name):
    with Service(redis, name=name) as service:
        service.client.send([FAULTY | {"asset": "a"}] * 5)
        saved(service, redis)
        kill(service, redis)
    redis.client.delete(service.key("checkpoints:0"))
    redis.client.rpush(service.key("checkpoints:0"), b"\xc1junk")
    with Service(redis, name=name) as service:
        service.client.send(FAULTY | {"asset": "b"})
        assert (service.drained()["anomalies"], service.status()["open_incidents"]) == (6, 0)
        assert "checkpoints:unreadable" in service.problems()["state_lost"]
        assert redis.client.lrange(service.key("checkpoints:unreadable"), 0, -1) == [b"\xc1junk"]
        opened, closed = service.client.incidents()
        assert (closed["state"], closed["incident_id"]) == ("closed", opened["incident_id"])


@pytest.mark.parametrize("rest", [1, 30], ids=["opening", "closing"])
def test_an_incident_opens_and_closes_once_though_the_chunk_of_one_entry_is_lost(
    redis, name, model, rest
):
    def scene_of(records):
        async def scene(detector, worker):
            with Client(redis_url=redis.url, detector=name) as client:
                client.send(records)
            await until(lambda: not redis.client.xlen(detector.store.keys.records(0)))
            return detector.store.keys

        return with_worker(redis, name, model, scene)

    keys = scene_of([FAULTY] * (2 if rest == 1 else 3))
    older = redis.client.lrange(keys.checkpoint(0), 0, -1)
    scene_of([FAULTY] if rest == 1 else CALM)
    redis.client.delete(keys.checkpoint(0))
    redis.client.rpush(keys.checkpoint(0), *older, b"\xc1junk")
    scene_of(CALM)
    assert [entry["state"] for entry in bodies(redis, keys.incidents)] == ["opened", "closed"]


def test_incidents_close_after_a_kill_between_two_changes_of_the_partitions(redis, name):
    with Service(redis, name=name) as service:
        service.client.send([FAULTY | {"asset": asset} for asset in FLEET] * 3)
        assert service.drained()["open_incidents"] == len(FLEET)
        service.stop()
    for partition in (1, 2, 3):  # so that only one of the four saves a checkpoint before the kill
        redis.client.set(service.key(f"lease:{partition}"), "someone else")
    with Service(redis, "--partitions", 4, name=name) as service:
        wait_for(lambda: redis.client.exists(service.key("checkpoints:0")))
        kill(service, redis)
    with Service(redis, "--partitions", 2, name=name) as service:
        service.client.send([record | {"asset": asset} for record in CALM for asset in FLEET])
        assert service.drained()["open_incidents"] == 0
        assert len(list(service.client.incidents())) == 2 * len(FLEET)
        assert not redis.client.exists(service.key("checkpoints:inherited"))


@pytest.fixture
def three_slots():
    model = Model.load(PUMPS, "cpu")
    model.aligner.max_assets = 3
    return model


def test_dead_assets_give_way_to_new_ones_and_live_ones_make_a_problem(redis, name, three_slots):
    def send(assets, record):
        with Client(redis_url=redis.url, detector=name) as client:
            now = {"time": time.time()}  # records of one time differ, or they would be repeats
            records = (record | {"speed": record["speed"] + n} | now for n in range(len(assets)))
            client.send([x | {"asset": asset} for x, asset in zip(records, assets, strict=True)])

    def entries(detector):
        found = bodies(redis, detector.store.keys.incidents)
        return [(x["asset"], x["kind"], x["state"]) for x in found]

    async def fill_and_let_die(detector, worker):
        send("abcd", HEALTHY)
        await until(lambda: "assets_unwatched" in kinds(detector))
        await detector.change(lambda x: x.revised(rules=Rules(silent_seconds=0.5)), "test")
        await until(lambda: len(entries(detector)) == 3)
        await detector.change(lambda x: x.revised(rules=Rules(silent_seconds=0.4)), "test")
        send("ddd", FAULTY)
        await until(lambda: ("d", "anomaly", "opened") in entries(detector))
        assert entries(detector)[3] == ("a", "silent", "closed")
        await until(lambda: "assets_evicted" in kinds(detector))

    async def after_a_restart(detector, worker):
        send("eee", FAULTY)
        await until(lambda: ("e", "anomaly", "opened") in entries(detector))
        assert [x for x in entries(detector) if x[1:] == ("silent", "closed")][1][0] == "b"

    with_worker(redis, name, three_slots, fill_and_let_die)
    with_worker(redis, name, three_slots, after_a_restart)
