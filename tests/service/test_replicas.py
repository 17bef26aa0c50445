import signal
import zlib

from benchmarks.faults.run import fault_run
from tests.records import FAULTY, numbered
from tests.rig import ADMIN, PUMPS, Service, run, wait_for

FLEET = [FAULTY | {"asset": f"pump-{number % 16}", "id": number} for number in range(320)]


def shares(*replicas):
    return [replica.status()["partitions_here"] for replica in replicas]


def test_replicas_share_evenly_and_take_over_from_one_that_stops_or_dies(redis, name):
    def replica():
        return Service(redis, "--partitions", 6, name=name)

    with replica() as a, replica() as b, replica() as c:
        wait_for(lambda: list(map(len, shares(a, b, c))) == [2, 2, 2])
        assert sorted(partition for share in shares(a, b, c) for partition in share) == [*range(6)]
        a.client.send(FLEET)
        a.drained()
        wait_for(lambda: all(one.metric("records_scored_total") > 0 for one in (a, b, c)))

        a.client.set_threshold(1e30)
        wait_for(lambda: not c.post("/v1/score", FAULTY).json()["is_anomaly"][0], seconds=1)
        a.client.set_threshold(1)

        assert c.stop() == 0
        living = redis.client.zrange(a.key("replicas"), 0, -1)
        holders = redis.client.mget([a.key(f"lease:{partition}") for partition in range(6)])
        assert len(living) == 2
        assert set(holders) <= {*living, None}  # so nobody waits for a lease to lapse
        a.client.send(FLEET)
        a.drained()
        b.stop(signal.SIGKILL)
        a.client.send(FLEET)
        assert a.drained(seconds=10)["anomalies"] == 3 * len(FLEET)

        events = list(a.client.events())
        for asset in {record["asset"] for record in FLEET}:
            own = [event for event in events if event["asset"] == asset]
            assert [event["id"] for event in own] == [
                r["id"] for r in FLEET if r["asset"] == asset
            ] * 3
            assert own[0]["event_id"].startswith(f"{zlib.crc32(asset.encode()) % 6}:")


def test_the_number_of_partitions_changes_only_when_the_streams_are_drained(redis, name):
    with Service(redis, "--partitions", 2, name=name) as first:
        first.client.send(FLEET[:1])
        first.drained()
        first.stop()
    assert not any(redis.client.xlen(first.key(key)) for key in ("records", "records:1"))
    redis.client.xadd(first.key("records:1"), FAULTY)
    refused = run(
        "serve",
        f"{name}={PUMPS}",
        "--port",
        0,
        "--redis",
        redis.url,
        "--partitions",
        1,
        "--admin-token",
        "t",
    )
    assert (refused.returncode, "--partitions 2 until" in refused.stderr) == (2, True)

    with Service(redis, name=name) as old:
        assert old.drained()["partitions"] == 2
        with Service(redis, "--partitions", 3, name=name):
            old.client.send(FLEET)
            status = old.drained()
            assert (status["partitions"], status["anomalies"]) == (3, 2 + len(FLEET))


def test_detectors_in_one_service_keep_apart(redis, name):
    with Service(redis, f"other-{name}={PUMPS}", name=name) as service:
        service.client.set_threshold(1e30)
        other = {"detector": f"other-{name}"}
        service.post("/v1/records", numbered(FAULTY, 2))
        service.post("/v1/records", numbered(FAULTY, 3), params=other)
        wait_for(lambda: service.http.get("/v1/status", params=other).json()["anomalies"] == 3)
        assert [service.drained()[key] for key in ("records_scored", "anomalies")] == [2, 0]
        service.http.params = {}
        assert name in service.post("/v1/records", FAULTY).json()["detail"]
        unknown = service.http.get("/v1/admin/threshold?detector=x", headers=ADMIN)
        assert unknown.status_code == 404


def test_nothing_is_lost_or_repeated_in_a_short_fault_run():
    faults, totals = fault_run(records=20_000, faults=12, seed=1)
    assert len(faults) == 9
    assert totals["incident entries"] > 20
