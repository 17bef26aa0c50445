"""HTTP and stream throughput beside the peers: `python -m benchmarks.speed`. Needs wrk."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from benchmarks import workload
from benchmarks.load import LOAD_CORE, SERVER_CORE, peer_command, peer_server, wrk
from tests.rig import RedisServer, Service, wait_for

STREAM_RECORDS = 200_000


def scoring_rate(url, model, records, connections, seconds):
    table = workload.plant(records, seed=1)
    body = workload.as_json(table)
    reply = httpx.post(
        f"{url}/v1/score", content=body, headers={"Content-Type": "application/json"}
    )
    np.testing.assert_allclose(reply.json()["score"], workload.expected_scores(model, table), 1e-4)
    wrk(f"{url}/v1/score", body, connections, 1)
    runs = [wrk(f"{url}/v1/score", body, connections, seconds) for _ in range(3)]
    return statistics.median(records * run["requests"] / run["seconds"] for run in runs)


def ingest_rate(service, records, connections, seconds):
    """From the first request until the last record has its verdict."""
    body = workload.as_json(workload.plant(records, seed=1))

    def once():
        before, start = service.drained()["records_scored"], time.perf_counter()
        wrk(f"{service.url}/v1/records", body, connections, seconds)
        return (service.drained()["records_scored"] - before) / (time.perf_counter() - start)

    return statistics.median(once() for _ in range(3))


def fill(redis, key, form):
    records = workload.plant(1000, seed=1).to_dicts()
    if form == "JSON":
        records = [{"body": json.dumps(record, separators=(",", ":"))} for record in records]
    redis.client.delete(key)
    for _ in range(STREAM_RECORDS // len(records)):
        with redis.client.pipeline(transaction=False) as pipeline:
            for record in records:
                pipeline.xadd(key, record)
            pipeline.execute()


def drain_rates(redis, service, model, form):
    fill(redis, "in", form)

    def ours():
        before = service.drained()["records_scored"]
        redis.client.copy("in", "waiting")
        start = time.perf_counter()
        redis.client.rename("waiting", service.key("records"))
        wait_for(lambda: not redis.client.xlen(service.key("records")))
        seconds = time.perf_counter() - start
        assert service.status()["records_scored"] - before == STREAM_RECORDS
        redis.client.hdel(service.key("state"), "cursor:0")  # the next copy has the same ids
        time.sleep(1.5)
        return seconds

    def peer():
        command, env = peer_command("redis_loop", redis.url), os.environ | {"MODEL": str(model)}
        seconds = float(subprocess.check_output(command, env=env))
        redis.client.xgroup_destroy("in", "scorers")
        return seconds

    return [STREAM_RECORDS / statistics.median(run() for _ in range(3)) for run in (ours, peer)]


def show(title, ours, peer_name, peer):
    print(
        f"| {title} | {ours:,.0f} | {peer_name} | {peer:,.0f} | {ours / peer:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--models", type=Path, help="a folder that keeps the trained models")
    options = parser.parse_args()
    print("| Workload | Records a second | Peer | The peer's | Ratio |\n|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        model = workload.trained(options.models or Path(folder))
        with (
            RedisServer('save ""', prefix=LOAD_CORE) as redis,
            Service(redis, model=model, prefix=SERVER_CORE) as service,
            peer_server("plain_fastapi", model) as plain,
        ):
            for records, connections in ((1000, 4), (1, 64)):
                shape = records, connections, options.seconds
                ours, peer = (scoring_rate(url, model, *shape) for url in (service.url, plain))
                each = f"{records:,} a request, {connections} connections"
                show(f"`/v1/score`, {each}", ours, "FastAPI + pydantic", peer)
                show(
                    f"`/v1/records`, {each}",
                    ingest_rate(service, *shape),
                    "FastAPI + pydantic",
                    peer,
                )
            for form in ("JSON", "pairs"):
                ours, peer = drain_rates(redis, service, model, form)
                show(f"Stream drain, {form}", ours, "redis-py loop", peer)


if __name__ == "__main__":
    main()
