"""Ways in which a simpler design loses or repeats records."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from redis import ResponseError

from latentwatch_service.detector.detector import Detector
from latentwatch_service.storage import connection
from latentwatch_service.storage.partition import Partition
from latentwatch_service.storage.store import Store
from latentwatch_service.worker.recovery import restore
from tests.proxy import Proxy
from tests.records import FAULTY, HEALTHY, numbered
from tests.rig import RedisServer, Service, bodies, wait_for
from tests.variants import variant


class Hand:
    """A worker whose steps the test takes one at a time."""

    def __init__(self, detector):
        self.detector, self.keys = detector, detector.store.keys
        self.partition = Partition(detector.store, 0)

    async def read(self):
        self.claim = await self.partition.claim()
        self.step = await restore(self.detector, self.partition, self.claim, isolate=False)
        self.pipeline = self.step.pipeline
        self.entries = await self.partition.read(self.claim.cursor, 10, wait=False)
        await self.pipeline.apply_control(self.entries, self.detector)

    async def commit(self):
        done = self.step.run(self.entries, time.time())
        span, settings = done.entry_batch.span(self.claim.cursor), self.pipeline.loaded.settings
        return (await self.partition.commit(span, done.output, settings)).outcome


@pytest.fixture
def hands(redis, name, model):
    @asynccontextmanager
    async def two():
        async with connection.connect(redis.url) as client:
            pair = [
                Hand(Detector(name, model, Store(client, name, who, 10**6, 2**20))) for who in "ab"
            ]
            for hand in pair:
                await hand.detector.register(None)
            redis.client.xadd(pair[0].keys.records(0), FAULTY)
            yield pair

    async def play(scene):
        async with two() as (a, b):
            await scene(a, b)

    with ThreadPoolExecutor(1) as thread:  # the browser's driver may hold this thread's loop
        yield lambda scene: thread.submit(asyncio.run, play(scene)).result()


def test_a_commit_counts_once_and_a_deposed_worker_commits_nothing(hands, redis):
    @hands
    async def _(a, b):
        await a.read()
        assert await b.partition.claim() is None
        redis.client.delete(a.keys.lease(0))
        await b.read()
        assert await a.commit() == "lease lost"
        assert [await b.commit(), await b.commit()] == ["committed", "cursor moved"]
        await b.partition.release()
        assert await a.commit() == "cursor moved"
        assert redis.client.xlen(a.keys.anomalies) == 1


def test_a_checkpoint_by_another_worker_refuses_the_commit_though_the_cursor_stayed(hands, redis):
    @hands
    async def _(a, b):
        await a.read()
        redis.client.delete(a.keys.lease(0))
        await b.read()
        b.entries = []  # as when it opens silent incidents, which `a` would open again
        assert await b.commit() == "committed"
        await b.partition.release()
        assert await a.commit() == "cursor moved"


def test_a_batch_that_outlasts_its_lease_still_commits(hands, redis):
    @hands
    async def _(a, b):
        await a.read()
        redis.client.delete(a.keys.lease(0))
        assert await a.commit() == "committed"


def test_a_failover_that_rewinds_the_cursor_but_keeps_the_lease_trims_nothing(hands, redis):
    @hands
    async def _(a, b):
        before = {key: redis.client.dump(key) for key in (a.keys.state, a.keys.records(0))}
        await a.read()
        await a.commit()
        redis.client.xadd(a.keys.records(0), HEALTHY)
        await a.read()
        for key, content in before.items():
            redis.client.restore(key, 0, content, replace=True)
        assert await a.commit() == "cursor moved"
        assert redis.client.xlen(a.keys.records(0)) == 1


def test_a_worker_that_misses_a_control_message_commits_nothing(hands, redis):
    @hands
    async def _(a, b):
        await a.read()
        await b.detector.change(lambda settings: settings.with_threshold(2), "test")
        [(message, _)] = redis.client.xrevrange(a.keys.records(0), count=1)
        redis.client.xdel(a.keys.records(0), message)
        assert await a.commit() == "settings missed"
        await a.detector.refresh()
        await a.read()
        assert await a.commit() == "committed"
        assert [event["threshold"] for event in bodies(redis, a.keys.anomalies)] == [2]


def test_a_revision_does_not_repeat_after_a_failover(hands, redis):
    @hands
    async def _(a, b):
        before = {key: redis.client.dump(key) for key in (a.keys.state, a.keys.records(0))}
        await a.detector.change(lambda settings: settings.with_threshold(1), "test")
        await a.read()
        for key, content in before.items():
            redis.client.restore(key, 0, content, replace=True)
        await b.detector.change(lambda settings: settings.with_threshold(2), "test")
        redis.client.hdel(a.keys.state, "settings_entry:0")
        assert await a.commit() == "settings missed"


def test_a_change_during_a_restore_does_not_reach_back_to_waiting_records(hands, model):
    @hands
    async def _(a, b):
        claim = await a.partition.claim()
        await a.detector.change(lambda settings: settings.with_threshold(1e9), "test")
        step = await restore(a.detector, a.partition, claim, isolate=False)
        assert step.pipeline.loaded.threshold == model.threshold


def test_settings_reach_the_worker_in_order_with_the_records(redis, name):
    with Service(redis, name=name) as service:
        redis.client.set(service.key("lease:0"), "someone else")
        for threshold in (1, 2, 3):
            service.client.set_threshold(threshold)
            service.client.send(FAULTY)
        redis.client.delete(service.key("lease:0"))
        service.drained()
        assert [event["threshold"] for event in service.client.events()] == [1, 2, 3]


def test_a_commit_that_would_fail_halfway_writes_nothing(hands, redis):
    @hands
    async def _(a, b):
        redis.client.xadd(a.keys.records(0), {"body": "junk"})
        redis.client.set(a.keys.dead_letters, "not a stream")
        await a.read()
        with pytest.raises(ResponseError, match="WRONGTYPE"):
            await a.commit()
        assert redis.client.xlen(a.keys.anomalies) == 0
        redis.client.delete(a.keys.dead_letters)
        assert await a.commit() == "committed"
        assert redis.client.xlen(a.keys.anomalies) == 1


def test_ids_below_the_cursor_are_scored_after_the_stream_is_deleted(redis, name):
    with Service(redis, name=name) as service:
        redis.client.xadd(service.key("records"), FAULTY, id="99999999999999-0")
        service.drained()
        redis.client.delete(service.key("records"))
        service.client.send(FAULTY)
        assert service.drained()["anomalies"] == 2


def test_records_that_someone_else_trims_are_counted_and_leave_no_phantom_backlog(redis, name):
    with Service(redis, name=name) as service:
        redis.client.set(service.key("lease:0"), "someone else")
        service.client.send(numbered(HEALTHY, 50))
        redis.client.xadd(service.key("records"), HEALTHY)
        assert service.status()["backlog"] == 51
        redis.client.xtrim(service.key("records"), 0, approximate=False)
        redis.client.delete(service.key("lease:0"))
        wait_for(lambda: service.status()["lost"] == 51)
        service.client.send(FAULTY)
        assert service.drained()["records_scored"] == 1
        assert service.problem("records_lost")
        assert "trimmed or deleted by someone else" in service.log
        assert service.metric("records_lost_total") == 51


def test_a_full_redis_refuses_records_but_still_scores_and_takes_a_threshold():
    with RedisServer('save ""') as redis, Service(redis) as service:
        redis.client.set(service.key("lease:0"), "someone else")
        service.client.send(numbered(FAULTY, 5))
        redis.client.config_set("maxmemory", 1)
        refused = service.post("/v1/records", FAULTY, headers={"Idempotency-Key": "k"})
        assert refused.status_code == 503
        assert service.client.set_threshold(0.75) == 0.75
        redis.client.delete(service.key("lease:0"))
        assert service.drained()["anomalies"] == 5

        redis.client.config_set("maxmemory", 0)  # the refusal must not have used up the key
        service.post("/v1/records", FAULTY, headers={"Idempotency-Key": "k"})
        assert service.drained()["anomalies"] == 6


def test_an_alarm_storm_keeps_the_newest_events_within_redis_memory():
    with RedisServer('save ""', "maxmemory 16mb") as redis, Service(redis) as service:
        service.client.send(numbered(FAULTY, 50_000))
        assert service.drained()["anomalies"] == 50_000
        kept = [event["id"] for event in bodies(redis, service.key("anomalies"))]
        assert kept == list(range(50_000 - len(kept), 50_000))
        assert 5e5 < redis.client.memory_usage(service.key("anomalies"), samples=0) < 6e6


def test_a_slow_consumer_group_pauses_scoring_then_ingest_and_loses_nothing(redis, name):
    with Service(redis, "--output-budget", 0.01, "--max-backlog", 100, name=name) as service:
        anomalies, seen = service.key("anomalies"), []
        redis.client.xgroup_create(anomalies, "pager", "0", mkstream=True)
        service.client.send(numbered(FAULTY, 50))
        service.drained()
        unacknowledged = redis.client.xreadgroup("pager", "one", {anomalies: ">"})[0][1]
        service.client.send(numbered(FAULTY, 150)[50:])
        wait_for(lambda: service.status()["paused_by"] == "pager")
        assert 'group="pager"} 1' in service.http.get("/metrics").text
        refused = service.post("/v1/records", FAULTY)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "'pager'" in refused.json()["detail"]
        assert redis.client.xlen(anomalies) == 50

        def consume(entries):
            seen.extend(json.loads(fields[b"body"])["id"] for _, fields in entries)
            return redis.client.xack(anomalies, "pager", *(entry_id for entry_id, _ in entries))

        consume(unacknowledged)
        assert service.drained()["paused_by"] is None
        consume(redis.client.xreadgroup("pager", "one", {anomalies: ">"})[0][1])
        assert seen == list(range(150))


def test_the_client_retries_a_lost_reply_and_nothing_is_stored_twice(redis, name):
    with Proxy(redis.port) as proxy, Service(proxy, name=name) as service:
        service.client.send(HEALTHY)
        proxy.swallow_replies = True
        assert service.client.send(numbered(FAULTY, 3)).accepted == 3
        assert service.metric("requests_refused_total") == 1
        assert service.drained()["anomalies"] == 3


def test_dead_letters_can_be_sent_again_once_a_model_can_score_them(redis, name, tmp_path):
    sensors = ("a", "flow", "b", "c", "d", "vibration")
    (tmp_path / "other.onnx").write_bytes(variant(sensors=sensors))
    late = {"a": 2400, "flow": 50, "vibration": 9, "id": "late"}
    with Service(redis, name=name) as service:
        redis.client.xadd(service.key("records"), late)
        redis.client.xadd(service.key("records"), {"body": "junk"})
        wait_for(lambda: service.drained()["dead_letters"] == 2)
        assert service.client.resend_dead_letters() == {"resent": 0, "kept": 2}
        service.stop(signal.SIGTERM)
    with Service(redis, "--replace-sensors", name=name, model=tmp_path / "other.onnx") as service:
        assert service.client.resend_dead_letters() == {"resent": 1, "kept": 1}
        service.drained()
        assert [event["id"] for event in service.client.events()] == ["late"]
        assert [letter["original"] for letter in service.client.dead_letters()] == ["junk"]
