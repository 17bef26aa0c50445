"""Every kind of Redis that is supported, as a real server on loopback."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from latentwatch import Client
from latentwatch_service.storage.private_redis import fetch_server
from tests.records import FAULTY, numbered
from tests.rig import PUMPS, RedisServer, Service, reserve_port, run, wait_for


def works(service, earlier=0):
    service.client.send(numbered(FAULTY, 40))
    assert wait_for(lambda: service.drained()["anomalies"] == earlier + 40)
    assert len(list(service.client.events(last=40))) == 40


def refusal(url):
    result = run("serve", PUMPS, "--port", 0, "--redis", url, "--admin-token", "t")
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    "package", [("redis-server", "7.0.*"), ("redis-server", "8.*"), ("valkey-server", ">=8")]
)
def test_each_server_scores_trims_and_keeps_dead_letters(package):
    with (
        RedisServer(binary=fetch_server(*package)) as redis,
        Service(redis, "--output-budget", 0.03) as service,
    ):
        redis.client.xadd(service.key("records"), {"body": "junk"})
        for earlier in (0, 40, 80):
            works(service, earlier)
        assert redis.client.xlen(service.key("anomalies")) < 120
        assert [service.status()[key] for key in ("dead_letters", "lost")] == [1, 0]


def test_a_policy_that_could_evict_a_stream_is_refused():
    with RedisServer("maxmemory-policy allkeys-lru") as redis:
        assert "set it to noeviction" in refusal(redis.url)


def test_tls_with_an_acl_user_that_may_touch_only_its_own_keys(tmp_path):
    authority, port = trustme.CA(), reserve_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "own.pem"
    )
    settings = [f"tls-port {port}", "tls-auth-clients no"]
    settings += [f"tls-{part}-file {tmp_path}/own.pem" for part in ("cert", "key")]
    settings += ["user watch on >s3cr@t ~latentwatch:* +@all -@dangerous"]
    url = f"rediss://watch:s3cr%40t@127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem"
    with RedisServer(*settings, binary=fetch_server("redis-server", "8.*")):
        with Service(url) as service:
            works(service)
            assert "s3cr" not in service.log
            assert "Cannot read Redis's eviction policy" in service.log
        assert "user and password" in refusal(url.replace("s3cr", "wrong"))
        assert "certificate verify failed" in refusal(url.partition("?")[0])


def test_sentinel_fails_over_and_nothing_that_was_replicated_is_lost():
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer("repl-diskless-sync-delay 0"))
        replica = stack.enter_context(RedisServer(f"replicaof 127.0.0.1 {primary.port}"))
        wait_for(lambda: replica.follows(primary))
        watch = [f"sentinel monitor plant 127.0.0.1 {primary.port} 1"]
        watch += ["sentinel down-after-milliseconds plant 1000"]
        sentinel = stack.enter_context(RedisServer(*watch))
        url = f"redis+sentinel://127.0.0.1:{reserve_port()},127.0.0.1:{sentinel.port}/plant"
        service = stack.enter_context(Service(url))
        service.client.set_threshold(0.75)
        works(service)
        wait_for(lambda: sentinel.client.sentinel_slaves("plant") and replica.follows(primary))
        primary.kill()
        works(service, earlier=40)
        assert replica.client.info()["role"] == "master"
        assert service.client.threshold() == 0.75


def test_a_cluster_spreads_detectors_and_fails_over():
    settings = ["cluster-enabled yes", "cluster-node-timeout 1500", "repl-diskless-sync-delay 0"]
    binary = fetch_server("redis-server", "8.*")
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                RedisServer(*settings, f"cluster-port {reserve_port()}", binary=binary)
            )
            for _ in range(6)
        ]
        addresses = [f"127.0.0.1:{node.port}" for node in nodes]
        create = ["--cluster", "create", *addresses, "--cluster-replicas", "1", "--cluster-yes"]
        subprocess.run(
            [Path(binary).with_name("redis-cli"), *create], check=True, capture_output=True
        )
        wait_for(
            lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes)
        )
        url = f"redis+cluster://{','.join(addresses)}"
        service = stack.enter_context(Service(url, f"belts={PUMPS}", "--partitions", 2))
        works(service)

        def holders(detector, role):
            return [
                n
                for n in nodes
                if n.client.keys(f"*{{{detector}}}*") and n.client.info()["role"] == role
            ]

        [primary], [replica] = (
            holders("pumps", "master"),
            wait_for(lambda: holders("pumps", "slave")),
        )
        assert holders("belts", "master") != [primary]
        wait_for(lambda: replica.follows(primary))
        with Client(redis_url=url, detector="pumps") as direct, ThreadPoolExecutor(1) as thread:
            planned = thread.submit(replica.client.execute_command, "CLUSTER", "FAILOVER")
            sent = 40
            while not (planned.done() and primary.follows(replica)):
                for client in (direct, service.client):
                    sent += client.send(FAULTY).accepted
        assert service.drained()["anomalies"] == sent

        wait_for(lambda: primary.follows(replica))
        replica.kill()
        works(service, earlier=sent)
        assert primary.client.info()["role"] == "master"
