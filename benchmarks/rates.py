"""Records a second through each of the service's interfaces. No rate comes from wrong answers."""

import json
import os
import statistics
import subprocess
import time
from contextlib import contextmanager

import httpx
import numpy as np
import polars as pl

from benchmarks.load import LOAD_CORE, SERVER_CORE, peer_command, wrk
from latentwatch import Client, Model
from tests.rig import RedisServer, Service, wait_for


@contextmanager
def served(model, *settings):
    """The service on one core, and its Redis and this process on the other."""
    with (
        RedisServer('save ""', *settings, prefix=LOAD_CORE) as redis,
        Service(redis, model=model, prefix=SERVER_CORE) as service,
    ):
        service.redis, service.model = redis, Model.load(model, "cpu")
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {int(LOAD_CORE[-1])})
        yield service
        os.sched_setaffinity(0, cores)


def scoring(url, model, table, body, connections, seconds, runs=3):
    """The rate, and the median milliseconds of a request."""
    reply = httpx.post(
        f"{url}/v1/score", content=body, headers={"Content-Type": "application/json"}, timeout=60
    )
    is_arrow = "arrow" in reply.headers.get("content-type", "")
    scores = (pl.read_ipc_stream(reply.content) if is_arrow else reply.json())["score"]
    np.testing.assert_allclose(scores, model.score(table).score, 2e-3)
    results = [wrk(f"{url}/v1/score", [body], connections, seconds) for _ in range(runs)]
    rates = [len(table) * result["requests"] / result["seconds"] for result in results]
    return statistics.median(rates), statistics.median(result["p50_ms"] for result in results)


def check_flags(model, table, records, flagged):
    """Of a table sent over and over. With history, a repeat would not score as the first did."""
    if not model.has_history:
        expected = model.score(table).is_anomaly.mean() * records
        np.testing.assert_allclose(flagged, expected, 0.01)


def ingest(service, table, encode, connections, seconds, runs=3):
    """From the first request until the last record has its verdict.

    The table goes in 16 parts, since one body over and over is a plant whose sensors are stuck.
    """
    bodies = [encode(part) for part in table.iter_slices(len(table) // 16)]
    earlier = service.drained()["anomalies"]
    for body in bodies:
        service.post("/v1/records", body).raise_for_status()
    check_flags(service.model, table, len(table), service.drained()["anomalies"] - earlier)

    def once():
        before, start = service.drained()["records_scored"], time.perf_counter()
        wrk(f"{service.url}/v1/records", bodies, connections, seconds, refusals=True)
        return (service.drained(120)["records_scored"] - before) / (time.perf_counter() - start)

    return statistics.median(once() for _ in range(runs))


def fill(service, key, table, form, records):
    """Write a table over and over, as JSON bodies, as pairs, or as `Client`'s blocks."""
    if form == "blocks":
        with Client(redis_url=service.redis.url, detector=service.name) as client:
            client.send(pl.concat([table] * (records // len(table)), rechunk=True))
        return
    entries = table.to_dicts()
    if form == "JSON":
        entries = [{"body": json.dumps(entry, separators=(",", ":"))} for entry in entries]
    script = "for _, entry in ipairs(redis.call('XRANGE', KEYS[1], '-', '+'))"
    script += " do redis.call('XADD', KEYS[2], '*', unpack(entry[2])) end"
    with service.redis.client.pipeline(transaction=False) as pipeline:
        pipeline.delete("pattern")
        for entry in entries:
            pipeline.xadd("pattern", entry)
        for _ in range(records // len(table)):
            pipeline.eval(script, 2, "pattern", key)
        pipeline.execute()


def drain(service, table, form, records, runs=3):
    """The worker is held off by a foreign lease while the stream fills."""
    redis, state = service.redis.client, service.key("state")

    def scored():
        return int(redis.hget(state, "records_scored") or 0)

    def once():
        wait_for(lambda: not redis.xlen(service.key("records")))  # or it would replay them first
        redis.set(service.key("lease:0"), "benchmark")
        before, earlier = scored(), service.status()["anomalies"]
        fill(service, service.key("records"), table, form, records)
        time.sleep(1.2)  # until the worker's read has ended, and it asks for the lease
        redis.delete(service.key("lease:0"))
        while not redis.exists(service.key("lease:0")):
            time.sleep(0.001)
        start = time.perf_counter()
        while scored() - before < records:
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        check_flags(service.model, table, records, service.status()["anomalies"] - earlier)
        return records / seconds

    return statistics.median(once() for _ in range(runs))


def peer_drain(service, model, table, form, records):
    fill(service, "in", table, form, records)

    def once():
        command, env = (
            peer_command("redis_loop", service.redis.url),
            os.environ | {"MODEL": str(model)},
        )
        seconds = float(subprocess.check_output(command, env=env))
        check_flags(service.model, table, records, service.redis.client.xlen("out"))
        service.redis.client.delete("out")
        service.redis.client.xgroup_destroy("in", "scorers")
        return records / seconds

    rate = statistics.median(once() for _ in range(3))
    service.redis.client.delete("in")
    return rate


def best_of(action, runs=3):
    """The seconds of the quickest run."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)
