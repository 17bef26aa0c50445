"""Whatever a record does to a batch, the others are scored."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentwatch import Client
from latentwatch.feeds.feeds import Delivery
from latentwatch.formats import block, pairs
from latentwatch.formats.json import JsonReader
from latentwatch.incidents.tracker import Tracker
from latentwatch.model.graph import Graph
from latentwatch.simulator import Fault, simulate
from latentwatch_service.detector.detector import LoadedSettings
from latentwatch_service.monitoring.metrics import Metrics
from latentwatch_service.storage.settings import Settings
from latentwatch_service.worker import checkpoint
from latentwatch_service.worker.entries import decode_entries
from latentwatch_service.worker.events import Sources, dead_letters
from latentwatch_service.worker.pipeline import PartitionPipeline
from latentwatch_service.worker.step import Step
from tests.inprocess import kinds, until, with_worker
from tests.records import FAULTY, HEALTHY, SENSORS
from tests.rig import bodies

PLANT = simulate(200, faults=[Fault("worn bearing", "pump-2", 50, 120)], seed=4).with_row_index(
    "id"
)


def fail_when(monkeypatch, owner, method, is_poison):
    """The method does all its work first, so it leaves the state half changed."""
    original = getattr(owner, method)

    def failing(self, *arguments):
        result = original(self, *arguments)
        if is_poison(*arguments):
            raise ZeroDivisionError("injected")
        return result

    monkeypatch.setattr(owner, method, failing)


def test_only_the_rows_that_raise_become_dead_letters_and_they_leave_no_trace(
    redis, name, model, monkeypatch
):
    poison = {7, 300, 301}
    fail_when(monkeypatch, Tracker, "update", lambda x, *_: poison & set(x.batch.meta["id"]))
    fail_when(monkeypatch, pairs.PairsReader, "read", lambda cells: b"poison" in cells)

    async def scene(detector, worker):
        keys = detector.store.keys
        redis.client.xadd(keys.records(0), HEALTHY | {"note": "poison"})
        with Client(redis_url=redis.url, detector=name) as client:
            client.send(PLANT)
        await until(lambda: not redis.client.xlen(keys.records(0)))
        await until(lambda: kinds(detector) == {"dead_letters"})
        assert worker.healthy
        return [bodies(redis, x) for x in (keys.dead_letters, keys.anomalies, keys.incidents)]

    letters, events, incidents = with_worker(redis, name, model, scene)
    assert [json.loads(x["original"]).get("id") for x in letters] == [None, *sorted(poison)]
    assert all("ZeroDivisionError: injected" in letter["reason"] for letter in letters)
    rest = PLANT.filter(~PLANT["id"].is_in(poison))
    expected = model.score(rest)
    assert [event["id"] for event in events] == rest["id"].filter(expected.is_anomaly).to_list()
    assert [x["score"] for x in events] == pytest.approx(expected.score[expected.is_anomaly], 1e-5)
    assert [entry["state"] for entry in incidents] == ["opened", "closed"]


def test_when_every_record_fails_none_is_dropped_and_the_worker_is_a_problem(
    redis, name, model, monkeypatch
):
    broken = [True]
    fail_when(monkeypatch, Graph, "run", lambda *_: broken)

    async def scene(detector, worker):
        keys = detector.store.keys
        redis.client.xadd(keys.records(0), FAULTY)
        await until(lambda: not worker.healthy)
        assert kinds(detector) == {"worker_failing"}
        broken.clear()
        await until(lambda: redis.client.xlen(keys.anomalies) and worker.healthy)
        assert (kinds(detector), redis.client.xlen(keys.dead_letters)) == (set(), 0)

    with_worker(redis, name, model, scene)


def test_an_error_of_the_commit_script_counts_as_a_failure(redis, name, model):
    async def scene(detector, worker):
        redis.client.set(detector.store.keys.anomalies, "not a stream")
        redis.client.xadd(detector.store.keys.records(0), FAULTY)
        await until(lambda: not worker.healthy)
        assert "WRONGTYPE" in detector.problems.current()[0].message

    with_worker(redis, name, model, scene)


def test_an_array_that_is_rejected_whole_is_kept_whole(model):
    body = json.dumps([HEALTHY] * 50)
    entries, failed = [(b"1-0", [b"body", body.encode()])], {b"1-0": "why"}
    entry_batch = decode_entries(entries, JsonReader(model.manifest), failed)
    pipeline = PartitionPipeline(LoadedSettings.of(Settings(model=model.id, given=model.id), model))
    result = pipeline.run(entry_batch.batch, Delivery(entry_batch.arrivals))
    [letter] = dead_letters(Sources(0, entry_batch, model.manifest), result)
    assert json.loads(letter)["original"] == body


def test_odd_times_and_assets_stop_nothing_and_are_reported(service):
    odd = [{"time": "2026-01-01 \uff11\uff12:\uff13\uff10"}, {"time": "soon"}, {"asset": 10**300}]
    reply = service.post("/v1/records", [FAULTY | fields for fields in odd]).json()
    assert (reply["accepted"], reply["rejected"][0]["index"]) == (2, 2)
    service.drained()
    assert len(list(service.client.events())) == 2
    assert "'soon'" in service.problem("times_unreadable")
    assert service.http.get("/healthz").status_code == 200


numbers = st.floats() | st.integers() | st.sampled_from([1e38, -1e300, 1e15, 2**63, 10**200])
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=12), st.lists, max_leaves=3
)
times = anything | st.datetimes().map(str) | st.floats(1.7e9, 1.7e9 + 1e4) | st.integers(0, 30)
assets = st.sampled_from(["a", "", 0, 1.5, True, None, -(2**63), 2**64, "\0"]) | anything
records = st.builds(
    lambda base, odd, meta: base | odd | meta,
    st.sampled_from([HEALTHY, FAULTY, {}, {"sensor": "flow", "value": 55}]),
    st.dictionaries(st.sampled_from([*SENSORS, "value", "quality"]), anything, max_size=3),
    st.fixed_dictionaries({}, optional={"asset": assets, "time": times, "id": anything}),
)
fields = st.one_of(
    st.tuples(records, st.integers(1, 30)).map(lambda x: [b"body", json.dumps([x[0]] * x[1])]),
    records.map(lambda record: [b"body", json.dumps(record)]),
    records.map(lambda record: [str(x) for pair in record.items() for x in pair]),
    st.tuples(st.sampled_from([b"", block.MAGIC, b"\0LWR", b"\0LWS"]), st.binary()).map(
        lambda x: [b"body", b"".join(x)]
    ),
).map(lambda cells: [x if isinstance(x, bytes) else x.encode() for x in cells])


@settings(max_examples=100)
@given(st.lists(st.lists(fields, min_size=1, max_size=5), max_size=4), st.integers(0, 2**63))
def test_no_entries_make_a_step_fail_or_write_what_cannot_be_read_back(model, batches, first_id):
    loaded = LoadedSettings.of(Settings(model=model.id, given=model.id), model)
    live, restored = (checkpoint.Checkpointer(PartitionPipeline(loaded)) for _ in range(2))
    for number, batch in enumerate(batches):
        entries = [(b"%d-%d" % (first_id + 70_000 * number, x), y) for x, y in enumerate(batch)]
        while entries:
            done = Step(live, 0, Metrics("fuzz")).run(entries, 1e30)
            output, entries = done.output, entries[len(done.entry_batch.entries) :]
            if done.entry_batch.batch.is_complete and not done.result.aligned.origins:
                verdicts = output.scored + len(output.dead_letters) + output.repeats
                assert verdicts == len(done.entry_batch.batch)
            assert all(np.isfinite(json.loads(event)["score"]) for event in output.events)
            for chunk in output.checkpoint:
                restored.load(checkpoint.decode(chunk))
    assets = live.pipeline.assets()
    chunks = (checkpoint.decode(checkpoint.encode(x.pipeline, assets)) for x in (live, restored))
    saved, read_back = chunks
    assert (read_back.histories, len(read_back.incidents)) == (
        saved.histories,
        len(saved.incidents),
    )
