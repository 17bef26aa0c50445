"""What each release stored still opens, whole. `python -m tests.test_releases VERSION` adds one."""

import shutil
import signal
import sys

import numpy as np
import polars as pl
import pytest

from latentwatch import Client, Model
from latentwatch.simulator import Fault, simulate
from latentwatch_service.storage.private_redis import fetch_server
from tests.rig import PUMPS, ROOT, RedisServer, Service, wait_for

RELEASES = ROOT / "tests" / "releases"
THRESHOLD = 2.5


@pytest.mark.parametrize("release", sorted(RELEASES.glob("*")), ids=lambda path: path.name)
def test_the_model_scores_as_it_did_and_the_service_goes_on_from_the_snapshot(release):
    records = pl.read_parquet(release / "records.parquet")
    scores = Model.load(release / "pumps.onnx", "cpu").score(records)
    assert scores.score == pytest.approx(records["score"].to_numpy(), 1e-4)
    gaps = pl.read_parquet(release / "gaps.parquet")
    scores = Model.load(release / "pumps.onnx", "cpu").score(gaps)
    assert scores.score == pytest.approx(gaps["score"].to_numpy(), 1e-4, nan_ok=True)

    with RedisServer() as redis:
        redis.kill()
        shutil.copy(release / "dump.rdb", redis.home)
        redis.start()
        with Service(redis, model=release / "pumps.onnx") as service:
            status = service.drained()
            assert (status["threshold"], status["records_scored"]) == (THRESHOLD, len(records))
            assert service.client.set_rules()["on_delay"] == 4
            flagged = records.filter(pl.col("score") > THRESHOLD)
            events = list(service.client.events())
            assert [event["id"] for event in events] == flagged["id"].to_list()
            assert [event["score"] for event in events] == pytest.approx(
                flagged["score"].to_list(), 1e-4
            )
            assert [entry["state"] for entry in service.client.incidents()] == ["opened", "closed"]
            assert [letter["original"] for letter in service.client.dead_letters()] == ["junk"]


def with_gaps(records):
    """A tenth of the readings are missing."""
    random, sensors = np.random.default_rng(0), records.drop("id", "time", "asset").columns
    return records.with_columns(
        pl.when(random.random(len(records)) < 0.1).then(np.nan).otherwise(name).alias(name)
        for name in sensors
    )


def write(release):
    """A service that stopped in the middle of an incident, with blocks and JSON still unscored."""
    release.mkdir(parents=True)
    shutil.copy(PUMPS, release)
    records = simulate(
        120, pumps=2, faults=[Fault("worn bearing", "pump-2", 30, 80)], seed=1
    ).with_row_index("id")
    records.with_columns(score=Model.load(PUMPS, "cpu").score(records).score).write_parquet(
        release / "records.parquet"
    )
    gaps = with_gaps(records)
    gaps.with_columns(score=Model.load(PUMPS, "cpu").score(gaps).score).write_parquet(
        release / "gaps.parquet"
    )
    with RedisServer(binary=fetch_server("redis-server", "7.0.*")) as redis:  # the oldest format
        with Service(redis) as service:
            service.client.set_threshold(THRESHOLD)
            service.client.set_rules(on_delay=4)
            redis.client.xadd(service.key("records"), {"body": "junk"})
            service.client.send(records[:120])
            wait_for(lambda: service.status()["drift"])
            service.stop(signal.SIGTERM)
        with Client(redis_url=redis.url, detector="pumps") as client:
            client.send(records[120:200])
        redis.client.xadd(service.key("records"), {"body": records[200:].write_json()})
        redis.client.save()
        shutil.copy(redis.home / "dump.rdb", release)


if __name__ == "__main__":
    write(RELEASES / sys.argv[1])
