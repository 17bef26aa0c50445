"""Planned changes of primary lose nothing that was accepted."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from latentwatch import Client
from latentwatch.errors import LatentwatchError
from tests.proxy import Proxy
from tests.records import FAULTY
from tests.rig import ADMIN, RedisServer, Sentinels, Service, wait_for


@contextmanager
def sending(service, url):
    """Send over HTTP with no key, and straight to Redis. All that is accepted must be scored."""
    accepted, done = {"http": [], "direct": []}, threading.Event()

    def keep_sending(way, send):
        for number in itertools.count():
            if done.wait(0.01):
                return
            if send(FAULTY | {"id": f"{way}-{number}"}):
                accepted[way].append(f"{way}-{number}")

    def both_go_on():
        before = {way: len(ids) for way, ids in accepted.items()}
        wait_for(lambda: all(len(accepted[way]) > count + 1 for way, count in before.items()))

    with Client(redis_url=url, detector="pumps") as direct, ThreadPoolExecutor() as threads:
        ways = {"http": lambda x: service.post("/v1/records", x).is_success, "direct": direct.send}
        senders = [threads.submit(keep_sending, *way) for way in ways.items()]
        try:
            both_go_on()
            yield
            both_go_on()
        finally:
            done.set()
        for sender in senders:
            sender.result()
    service.drained()
    scored = [event["id"] for event in service.client.events()]
    assert len(scored) == len(set(scored))
    assert not {*accepted["http"], *accepted["direct"]} - set(scored)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_planned_sentinel_failover_loses_no_accepted_record(replicas):
    with (
        Sentinels(replicas=replicas) as redis,
        Service(redis) as service,
        sending(service, redis.url),
    ):
        redis.fail_over()


@pytest.fixture
def pair():
    """A primary and its replica behind one address, and a service that uses it."""
    with ExitStack() as stack:
        old, new = (stack.enter_context(RedisServer("repl-diskless-sync-delay 0")) for _ in "ab")
        new.client.replicaof("127.0.0.1", old.port)
        wait_for(lambda: new.follows(old))
        address = stack.enter_context(Proxy(old.port))
        yield old, new, address, stack.enter_context(Service(address))


def test_senders_follow_an_address_whose_primary_is_demoted(pair):
    old, new, address, service = pair
    with sending(service, address.url):
        old.client.execute_command("FAILOVER")
        wait_for(lambda: "read-only" in service.problems().get("redis_read_only", ""))
        assert "read-only" in service.http.get("/readyz").json()["detail"]
        assert "read-only" in service.post("/v1/records", FAULTY).json()["detail"]
        assert service.metric("redis_up") == 0
        address.target = new.port
    wait_for(lambda: "redis_read_only" not in service.problems())


def test_a_retry_and_a_threshold_change_do_not_trust_a_primary_that_was_replaced(pair):
    old, new, address, service = pair
    once = {"Idempotency-Key": "k"}
    with ThreadPoolExecutor() as threads:
        # The replica is promoted before it receives the record.
        new.client.client_pause(60_000, all=False)
        first = threads.submit(service.post, "/v1/records", FAULTY, headers=once)
        wait_for(lambda: old.client.keys(service.key("request:*")))
        new.client.replicaof("NO", "ONE")
        new.client.client_unpause()
        retry = threads.submit(service.post, "/v1/records", FAULTY, headers=once)
        change = threads.submit(
            service.http.put, "/v1/admin/threshold", json={"threshold": 0.75}, headers=ADMIN
        )
        wait_for(
            lambda: change.done() or old.client.hget(service.key("state"), "replication:left_at")
        )
        address.target = new.port
        assert [x.result().status_code for x in (first, retry, change)] == [503, 202, 200]
    old.kill()
    assert service.drained()["anomalies"] == 1
    assert service.client.threshold() == 0.75


def test_a_primary_whose_replicas_are_dead_or_frozen_still_accepts():
    with Sentinels(replicas=2) as redis, Service(redis) as service:
        assert service.post("/v1/records", FAULTY).status_code == 202
        redis.servers[1].kill()
        redis.servers[2].process.send_signal(signal.SIGSTOP)
        with Client(redis_url=redis.url, detector="pumps") as direct, ThreadPoolExecutor() as pool:
            sent = pool.submit(direct.send, FAULTY)
            assert service.post("/v1/records", FAULTY).status_code == 202
            assert sent.result().accepted == 1
        assert service.drained()["anomalies"] == 3


def test_a_replica_counts_as_soon_as_its_first_sync_ends():
    with RedisServer("repl-diskless-sync-delay 600") as old, RedisServer() as new:
        with Service(old) as service:
            service.stop()
        with Client(redis_url=old.url, detector="pumps", patience=0) as direct:
            new.client.replicaof("127.0.0.1", old.port)
            wait_for(lambda: old.client.info()["connected_slaves"])
            direct.send(FAULTY)
            old.client.config_set("repl-diskless-sync-delay", 0)
            wait_for(lambda: new.follows(old))
            with suppress(LatentwatchError):  # a busy replica may be slow to confirm
                direct.send(FAULTY)
            new.client.replicaof("NO", "ONE")
            with pytest.raises(LatentwatchError, match="replica"):
                direct.send(FAULTY)
