"""No start, promotion or rollback loses a record or a model."""

import json
import threading

import pytest

from latentwatch.model.graph import Graph
from tests.inprocess import kinds, until, with_worker
from tests.records import FAULTY, numbered
from tests.rig import ADMIN_TOKEN, PUMPS, Service, run
from tests.variants import variant

FANS = {name: f"fan {name}" for name in FAULTY}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    changes = {"b": {"seed": 1}, "c": {"seed": 2}, "fans": {"sensors": tuple(FANS.values())}}
    for name, own in changes.items():
        (folder / name).write_bytes(variant(**own))
    return folder


def test_a_model_of_other_sensors_is_refused_unless_it_is_meant(redis, name, files):
    with Service(redis, name=name) as service:
        service.stop()
    records = numbered({FANS[sensor]: value for sensor, value in FAULTY.items()}, 20_000)
    redis.client.xadd(service.key("records"), {"body": json.dumps(numbered(FAULTY, 10))})
    options = "--port", 0, "--redis", redis.url, "--admin-token", ADMIN_TOKEN
    refused = run("serve", f"{name}={files / 'fans'}", *options)
    assert (refused.returncode, "--replace-sensors" in refused.stderr) == (2, True)

    redis.client.xadd(service.key("records"), {"body": json.dumps(records)})
    with Service(redis, "--replace-sensors", name=name, model=files / "fans") as service:
        status = service.drained()  # what waited is judged by the model of its time
        assert (status["records_scored"], status["dead_letters"]) == (10, len(records))
        commands = redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]
        assert service.client.resend_dead_letters() == {"resent": len(records), "kept": 0}
        assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] < commands + 2000
        assert service.drained()["records_scored"] == 10 + len(records)


def test_a_rollback_keeps_the_shadow_and_no_restart_undoes_a_promotion(redis, name, files):
    def active_after_starting(file):
        with Service(redis, name=name, model=file) as replica:
            return replica.status()["model"]

    with Service(redis, name=name) as service:
        a, b = (
            service.status()["model"],
            service.client.upload((files / "b").read_bytes())["shadow"],
        )
        service.client.promote()
        assert [active_after_starting(files / "b"), active_after_starting(PUMPS)] == [b, b]
        c = service.client.upload((files / "c").read_bytes())["shadow"]
        assert service.client.roll_back().items() >= {"active": a, "shadow": c}.items()
        assert service.client.promote()["active"] == active_after_starting(files / "b") == c


def test_a_shadow_that_fails_is_a_problem_and_stops_nothing(redis, name, model, files, monkeypatch):
    async def scene(detector, worker):
        shadow = await detector.open_model((files / "b").read_bytes())
        monkeypatch.setattr(type(shadow), "score_batch", lambda *_: 1 / 0)  # only a shadow calls it
        await detector.change(lambda settings: settings.revised(shadow=shadow.id), "test", shadow)
        redis.client.xadd(detector.store.keys.records(0), FAULTY)
        await until(lambda: kinds(detector) == {"shadow_failing"})
        assert redis.client.xlen(detector.store.keys.anomalies) == 1

    with_worker(redis, name, model, scene)


def test_slow_scoring_holds_up_neither_the_event_loop_nor_the_lease(
    redis, name, model, monkeypatch
):
    started, may_finish, run = threading.Event(), threading.Event(), Graph.run

    def slow(*arguments):
        started.set()
        assert may_finish.wait(30)
        return run(*arguments)

    async def scene(detector, worker):
        lease = detector.store.keys.lease(0)
        monkeypatch.setattr(Graph, "run", slow)
        redis.client.xadd(detector.store.keys.records(0), FAULTY)
        await until(started.is_set)  # which returns only if the loop still runs
        redis.client.pexpire(lease, 2000)
        await detector.store.heartbeat([0])
        assert redis.client.pttl(lease) > 2000
        may_finish.set()
        await until(lambda: redis.client.xlen(detector.store.keys.anomalies))

    with_worker(redis, name, model, scene)
