"""When Redis cannot be written, status, readiness, metrics and replies all name the cause."""

import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from latentwatch_service.monitoring.remedies import LOCAL
from tests.records import FAULTY
from tests.rig import ADMIN_TOKEN, RedisServer, Service, wait_for


@pytest.fixture(scope="module")
def site():
    with RedisServer("appendonly yes", 'save ""') as redis, Service(redis) as service:
        yield redis, service


def redis_problems(service):
    return {
        kind: text for kind, text in service.problems().items() if kind in [x.name for x in LOCAL]
    }


def names_the_cause(service, kind, words):
    wait_for(lambda: words in redis_problems(service).get(kind, ""))
    assert list(redis_problems(service)) == [kind]
    for reply in (service.http.get("/readyz"), service.post("/v1/records", FAULTY)):
        assert (reply.status_code, words in reply.json()["detail"]) == (503, True), reply.text
    assert service.metric("redis_up") == 0


def recovers(service):
    wait_for(lambda: service.http.get("/readyz").is_success and not redis_problems(service))
    assert service.post("/v1/records", FAULTY).status_code == 202
    assert service.metric("redis_up") == 1
    service.drained()


@contextmanager
def setting(redis, name, value):
    redis.client.config_set(name, value)
    try:
        yield
    finally:
        redis.client.config_set(name, 0)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("maxmemory", "redis_full", "Redis is full"),
        ("min-replicas-to-write", "redis_refuses", "Not enough good replicas"),
    ],
)
def test_a_redis_that_refuses_writes_is_a_problem_until_it_takes_them(site, name, kind, words):
    redis, service = site
    with setting(redis, name, 1):
        names_the_cause(service, kind, words)
        assert service.http.get("/v1/status").status_code == 200
    recovers(service)


def test_a_nearly_full_redis_is_a_problem_while_it_still_takes_records(site):
    redis, service = site
    redis.client.setrange("ballast", 50 * 2**20, "x")
    memory = redis.client.info("memory")["used_memory"]
    with setting(redis, "maxmemory", int(memory / 0.95)):
        wait_for(lambda: "nearly full" in service.problems().get("redis_full", ""))
        assert service.http.get("/readyz").is_success
    redis.client.delete("ballast")
    recovers(service)


def test_a_redis_that_cannot_write_its_disk_is_a_problem(site):
    redis, service = site
    redis.fill_disk()
    names_the_cause(service, "disk_full", "cannot write to its disk")
    assert service.http.get("/v1/status").status_code == 200
    redis.fill_disk(False)
    recovers(service)


def test_readiness_says_that_a_frozen_redis_does_not_answer(site):
    redis, service = site
    redis.process.send_signal(signal.SIGSTOP)
    reply = service.http.get("/readyz")
    redis.process.send_signal(signal.SIGCONT)
    assert (reply.status_code, "did not answer in time" in reply.text) == (503, True)
    recovers(service)


def test_the_readiness_probe_adds_nothing_to_the_append_only_file(site):
    redis, service = site

    def own_writes():
        files = (redis.home / "appendonlydir").glob("*.aof")
        content = b"".join(file.read_bytes() for file in files)
        return content.count(b"replication:") + content.count(b"max_backlog")

    before = own_writes()
    assert all(service.http.get("/readyz").is_success for _ in range(20))
    assert own_writes() == before


def test_a_full_disk_under_the_private_redis_is_named_before_and_after_it_fills(tmp_path):
    mount = f'mount -t tmpfs -o size=16m none {tmp_path} && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run(["env", *small_disk, "true"], capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    options = ["--data-dir", tmp_path, "--admin-token", ADMIN_TOKEN]
    with Service(None, *options, prefix=small_disk) as service:
        wait_for(lambda: "MiB left" in service.problems().get("disk_full", ""))
        assert service.post("/v1/records", FAULTY).status_code == 202

        ballast = Path(f"/proc/{service.process.pid}/root{tmp_path}/ballast")
        with suppress(OSError):
            ballast.write_bytes(bytes(16 * 2**20))
        wait_for(lambda: "private Redis ended" in service.log)
        assert "is full" in service.post("/v1/records", [FAULTY] * 2000).json()["detail"]
        for _ in range(10):  # whether Redis is up or down just now
            assert "is full" in service.http.get("/readyz").json()["detail"]
            assert "is full" in service.problems()["disk_full"]

        ballast.unlink()
        service.client.send(FAULTY)
        assert service.drained()["anomalies"] == 2
