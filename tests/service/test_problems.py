"""Whatever goes wrong with the watching is listed, with its remedy."""

import json
import signal
import socket
import time

import numpy as np
import pytest

from latentwatch import LatentwatchError
from latentwatch.simulator import simulate
from latentwatch_service.monitoring import summaries
from tests.records import FAULTY, HEALTHY, numbered
from tests.rig import ADMIN_TOKEN, RedisServer, Service, run, wait_for

CALM = simulate(400, pumps=1, seed=4).drop("time", "asset").to_dicts()


def states(service):
    return [(entry["kind"], entry["state"]) for entry in service.client.incidents()]


def test_a_forgotten_group_is_a_problem_on_every_replica_until_it_is_removed(redis, name):
    def replica():
        return Service(redis, "--output-budget", 0.1, name=name)

    with replica() as a, replica() as b:
        assert a.status()["problems"] == []
        redis.client.xgroup_create(a.key("anomalies"), "pager/1", "0", mkstream=True)
        a.client.send(numbered(FAULTY, 40))
        assert a.drained()["paused_by"] is None
        [problem] = b.status()["problems"]
        assert (problem["kind"], problem["since"][:2]) == ("group_stalled", "20")
        assert "'pager/1'" in problem["message"]
        assert "latentwatch groups --remove" in problem["message"]
        assert f'{{detector="{name}",kind="group_stalled"}} 1' in b.http.get("/metrics").text
        assert "problem group_stalled" in b.log

        for _ in range(2):
            a.client.send(numbered(FAULTY, 200))
            wait_for(lambda: (now := a.status())["paused_by"] or not now["backlog"])
        assert "scoring_paused" in b.problems()
        env = {"LATENTWATCH_URL": a.url, "LATENTWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
        assert json.loads(run("groups", env=env).stdout)["name"] == "pager/1"
        assert run("groups", "--remove", "pager/1", env=env).returncode == 0
        assert a.drained()["records_scored"] == 440
        wait_for(lambda: not {"group_stalled", "scoring_paused"} & b.problems().keys())
        assert "problem group_stalled has cleared" in b.log
        with pytest.raises(LatentwatchError, match="no consumer group"):
            a.client.remove_group("pager/1")


def test_trimmed_output_is_counted_and_a_reader_that_resumes_is_told(redis, name):
    with Service(redis, "--output-budget", 0.01, name=name) as service:
        service.client.send(FAULTY)
        service.drained()
        after = service.http.get("/v1/anomalies").json()["next"]

        def resumed():
            return service.http.get(
                "/v1/anomalies", params={"detector": name, "after": after}
            ).json()

        assert "gap" not in resumed()
        for _ in range(2):
            service.client.send(numbered(FAULTY, 50))
            redis.client.xadd(service.key("records"), {"body": json.dumps([{}] * 50)})
            status = service.drained()
        assert status["trimmed"] == {"anomalies": 51, "incidents": 0, "dead_letters": 50}
        wait_for(lambda: service.problem("dead_letters").startswith("100 record(s)"))
        assert status["lost"] == service.metric("records_lost_total") == 50
        assert resumed()["gap"]
        assert service.problems().keys() == {
            "output_trimmed",
            "reader_gap",
            "dead_letters",
            "dead_letters_trimmed",
        }


def test_incident_entries_wait_for_the_webhook_up_to_four_budgets(redis, name, tmp_path):
    def open_incidents(first, count):
        service.client.send([FAULTY | {"asset": x} for x in range(first, first + count)] * 3)
        return service.drained()["trimmed"]["incidents"]

    with socket.socket() as closed:  # bound, so that nobody else listens there
        closed.bind(("127.0.0.1", 0))
        hook = f"http://127.0.0.1:{closed.getsockname()[1]}"
        options = "--webhook", hook, "--output-budget", 0.02, "--data-dir", tmp_path
        with Service(redis, *options, name=name) as service:
            assert [open_incidents(first, 25) for first in (0, 25, 50)] == [0, 0, 0]
            assert "webhook_dropped" not in service.problems()
            assert open_incidents(75, 100) > 0
            assert "before the webhook had them" in service.problem("webhook_dropped")


def test_records_on_a_stream_beyond_the_partitions_are_scored_and_reported(redis, name):
    redis.client.xadd(f"latentwatch:{{{name}}}:records:3", FAULTY)
    with Service(redis, "--partitions", 2, name=name) as service:
        wait_for(lambda: service.status()["anomalies"] == 1)
        assert service.problem("stray_records")


def test_open_incidents_come_worst_first_in_pages_and_entries_can_be_filtered(redis, name):
    fleet = [
        FAULTY | {"asset": asset, "vibration": 5 + asset, "time": 1.7e9 + asset}
        for asset in np.random.default_rng(0).permutation(120).tolist()
    ]
    with Service(redis, name=name) as service:
        service.client.send([x | {"speed": x["speed"] + n} for n in range(3) for x in fleet])
        service.drained()

        def get(path, **query):
            return service.http.get(path, params=query).json()

        pages = [get("/v1/incidents/open", limit=50, offset=x) for x in (0, 50, 100)]
        assert [x["asset"] for page in pages for x in page] == list(range(119, -1, -1))
        period = {"since": 1.7e9 + 10, "until": "2023-11-14T22:13:32Z"}
        assert {x["asset"] for x in get("/v1/incidents", **period)["entries"]} == {10, 11, 12}
        first = get("/v1/incidents", after="0", limit=2, **period)
        rest = get("/v1/incidents", after=first["next"], **period)
        assert {x["asset"] for x in first["entries"] + rest["entries"]} == {10, 11, 12}
        assert len(get("/v1/incidents", asset=7, kind="anomaly")["entries"]) == 1
        assert len(get("/v1/anomalies", asset=7)["entries"]) == 3
        assert get("/v1/incidents", kind="silent")["entries"] == []
        assert "cannot read the time" in get("/v1/incidents", since="lately")["detail"]


def test_an_asset_on_local_time_falls_silent_however_often_the_threshold_changes(redis, name):
    with Service(redis, name=name) as service:
        service.client.set_rules(silent_seconds=2)
        for record in CALM[:8]:
            service.client.send(record | {"asset": "local", "time": time.time() + 7200})
            time.sleep(0.3)
        wait_for(lambda: service.client.set_threshold(1e3) and states(service))
        assert states(service) == [("silent", "opened")]


def test_a_redis_that_is_only_nearly_full_hides_no_silence():
    with RedisServer('save ""') as redis, Service(redis) as service:
        redis.client.setrange("ballast", 40 * 2**20, "x")
        redis.client.config_set("maxmemory", int(redis.client.info()["used_memory"] / 0.93))
        service.client.set_rules(silent_seconds=1)
        wait_for(lambda: "redis_full" in service.problems())
        service.client.send(HEALTHY | {"time": time.time()})
        assert wait_for(lambda: states(service)) == [("silent", "opened")]


@pytest.mark.parametrize("partitions", [1, 2])
def test_an_outage_of_the_service_and_a_slow_replay_are_one_problem_each(redis, name, partitions):
    def send_now(record):
        service.client.send([record | {"asset": x, "time": time.time()} for x in range(200)])

    with Service(redis, name=name) as service:
        service.client.set_rules(silent_seconds=4)
        for record in CALM[:3]:
            send_now(record)
        service.drained()
        service.stop(signal.SIGKILL)
    time.sleep(5)  # which also ends its leases
    with Service(redis, "--partitions", partitions, name=name) as service:
        send_now(CALM[3])
        service.client.set_rules(silent_seconds=None)
        service.client.send([x | {"time": 1.7e9 + 120 * row} for row, x in enumerate(CALM)])
        service.drained()
        assert "silent" not in dict(states(service))
        wait_for(lambda: service.problems().keys() == {"watching_interrupted", "feed_rate"})
        assert service.problems()["watching_interrupted"].startswith("200 asset(s)")


@pytest.mark.parametrize("partitions", [1, 8, 64])
def test_drift_covers_two_minutes_whatever_the_partitions(model, partitions):
    scores, written = model.score(simulate(5)), []
    builders = [summaries.SummaryBuilder(model) for _ in range(partitions)]
    for second in range(200):
        for builder in builders[: partitions if second % (partitions // 16 or 1) == 0 else 0]:
            builder.add(scores)
            written += builder.take(second, partitions)
    count = summaries.DRIFT_SECONDS * min(partitions, summaries.MAX_PER_SECOND)
    recent = summaries.read_summaries(written[-count:], model, summaries.DRIFT_SECONDS, partitions)
    assert recent[-1].time - recent[0].time == pytest.approx(120, abs=16)


def test_a_model_that_flags_most_records_for_a_minute_is_a_problem(redis, name, model):
    builder, scores = summaries.SummaryBuilder(model), model.score(simulate(5), threshold=0)
    for second in range(70):
        builder.add(scores)
        redis.client.xadd(f"latentwatch:{{{name}}}:pulse", {"body": builder.take(second, 1)[0]})
    with Service(redis, name=name) as service:
        assert "flags 100%" in wait_for(service.problems)["model_misfit"]
