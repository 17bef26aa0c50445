import gzip
import io
import json
import random

import polars as pl
import pyarrow
import pytest

from latentwatch import Client, LatentwatchError
from latentwatch.simulator import example_faults, simulate
from tests.records import FAULTY, HEALTHY, numbered
from tests.rig import Service

PLANT = simulate(50, faults=example_faults(50), seed=4)


def arrow(table, **options):
    return table.write_ipc_stream(None, **options).getvalue()


def telegraf(table):
    """As its OPC UA input sends them: one sensor in each item."""
    items = [
        {
            "name": "opcua",
            "tags": {"asset": asset, "id": name},
            "fields": {name: value, "Quality": "OK"},
            "timestamp": time,
        }
        for time, asset, name, value in table.with_columns(pl.col("time").dt.epoch("s"))
        .unpivot(index=["time", "asset"])
        .rows()
    ]
    return json.dumps({"metrics": items}).encode()


@pytest.mark.parametrize(
    "body",
    [
        PLANT.write_ndjson().encode(),
        PLANT.write_ndjson().replace("\n", "\r\n").encode(),
        PLANT.write_csv().encode(),
        PLANT.write_csv(separator=";", decimal_comma=True).encode("utf-16"),
        telegraf(PLANT),
    ],
    ids=["lines", "CRLF lines", "CSV", "saved CSV", "Telegraf"],
)
def test_every_form_gives_the_same_scores(service, model, body):
    expected = model.score(PLANT)
    assert service.post("/v1/score", body).json()["score"] == pytest.approx(expected.score, 1e-5)
    service.post("/v1/records", gzip.compress(body), headers={"Content-Encoding": "gzip"})
    service.drained()
    assert [x["asset"] for x in service.client.events()] == PLANT["asset"].filter(
        expected.is_anomaly
    ).to_list()


def test_a_bad_line_hurts_only_itself(service):
    reply = service.post("/v1/score", f"{json.dumps(HEALTHY)}\n{{oops\n{json.dumps(FAULTY)}").json()
    assert reply["is_anomaly"] == [False, None, True]


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_arrow_in_gives_arrow_out(service, model, compression):
    table = PLANT.with_columns(
        pl.col(pl.Float64).cast(pl.Float32), pl.col("asset").cast(pl.Categorical)
    )
    table[3, "flow"] = None
    reply = service.post("/v1/score", arrow(table, compression=compression))
    assert reply.headers["content-type"] == "application/vnd.apache.arrow.stream"
    scored = pyarrow.ipc.open_stream(reply.content).read_all().to_pydict()
    assert scored["score"] == pytest.approx(model.score(table).score, 1e-5)
    assert (scored["missing"][3], scored["threshold"][0]) == ("flow", model.threshold)
    assert service.post("/v1/records", arrow(table)).json()["accepted"] == len(table)


@pytest.mark.parametrize("kind", [pl.Float32, pl.Float64])
def test_arrow_with_nothing_but_sensors_is_matched_by_name(service, model, kind):
    table = PLANT.select(reversed(model.sensors)).cast(kind)
    sink = io.BytesIO()
    with pyarrow.ipc.new_stream(sink, table.to_arrow().schema) as writer:
        writer.write(table.to_arrow())
    for body in (arrow(table), arrow(table.select(model.sensors)), sink.getvalue()):
        scored = pyarrow.ipc.open_stream(service.post("/v1/score", body).content).read_all()
        assert scored["score"].to_pylist() == pytest.approx(model.score(table).score, 1e-5)
        assert scored["is_anomaly"].to_pylist() == model.score(table).is_anomaly.tolist()


def test_damaged_or_swollen_arrow_is_refused_and_the_service_lives(service):
    bomb = pl.select(flow=pl.repeat(0.0, 20_000_000))
    assert service.post("/v1/score", arrow(bomb, compression="zstd")).status_code == 413
    chance = random.Random(0)
    for body in [arrow(PLANT.head(3)), arrow(PLANT.head(3).drop("time", "asset"))] * 250:
        damaged = bytearray(body)
        damaged[chance.randrange(4, len(body))] = chance.choice([0, 1, 127, 255])
        assert service.post("/v1/score", bytes(damaged)).status_code in (200, 413, 422), service.log


def test_the_client_batches_single_records_by_itself(service):
    before = service.metric("batch_size_count")
    with Client(service.url) as client:
        for record in numbered(FAULTY, 3000):
            client.submit(record)
    service.drained()
    assert [event["id"] for event in service.client.events()] == list(range(3000))
    assert service.metric("batch_size_count") - before < 300


def test_the_client_writes_straight_to_redis_with_no_service_running(redis, name, model):
    with Service(redis, "--partitions", 3, name=name) as first:
        first.stop()
    with Client(redis_url=redis.url, detector=name) as client:
        assert client.send(PLANT).accepted == len(PLANT)
        assert list(client.send([FAULTY, {"flux": 1}]).rejected) == [1]
    with Service(redis, name=name) as service:
        assert service.drained()["anomalies"] == model.score(PLANT).is_anomaly.sum() + 1
    with (
        Client(redis_url=redis.url, detector="unknown") as client,
        pytest.raises(LatentwatchError, match="no detector"),
    ):
        client.send(FAULTY)


def test_an_event_is_acknowledged_only_after_the_callers_code_has_run(service, redis):
    service.client.send(numbered(FAULTY, 3))
    service.drained()
    with Client(service.url, redis_url=redis.url) as client:
        seen = []
        for event in client.consume("pager"):
            if event["id"] == 1:
                break
            seen.append(event["id"])
        seen += [event["id"] for event in client.consume("pager", follow=False)]
    assert seen == [0, 1, 2]
    assert redis.client.xpending(service.key("anomalies"), "pager")["pending"] == 0
