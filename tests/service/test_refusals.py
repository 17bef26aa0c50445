"""Whatever the service refuses or skips, it says so."""

import gzip
import json

import polars as pl
import pytest

from tests.records import FAULTY, HEALTHY, SENSORS
from tests.rig import ADMIN, Service, resident_bytes, wait_for

HEADER, ROW = ",".join(SENSORS), ",".join(map(str, HEALTHY.values()))


@pytest.fixture(scope="module")
def own(redis):
    options = ["--api-token", "api", "--max-backlog", 100, "--output-budget", 0.01]
    with Service(redis, *options, name="refusing") as service:
        service.http.headers.update(ADMIN)
        yield service


def messages(service, kind):
    return " ".join(x["message"] for x in service.status()["problems"] if x["kind"] == kind)


def test_rejected_records_of_both_routes_are_one_problem(own):
    for path in ("/v1/records", "/v1/score"):
        assert own.post(path, [HEALTHY, {"flux": 1}, {}]).is_success
    wait_for(lambda: messages(own, "records_rejected").startswith("4 record(s) were rejected"))


@pytest.mark.parametrize(
    ("method", "options", "status"),
    [
        ("POST", {"headers": {"Authorization": "Bearer wrong"}}, 401),
        ("POST", {"params": {"detector": "unknown"}}, 404),
        ("PUT", {}, 405),
        ("POST", {"headers": {"Content-Encoding": "br"}}, 415),
        ("POST", {}, 422),
    ],
)
def test_an_invalid_request_with_records_is_a_problem(own, method, options, status):
    assert own.http.request(method, "/v1/records", content="{", **options).status_code == status
    wait_for(lambda: f"got {status}; the last, from 127.0.0.1" in messages(own, "requests_invalid"))


def test_a_request_refused_for_a_full_backlog_is_a_problem(own, redis):
    redis.client.xgroup_create(own.key("anomalies"), "stalled", "0", mkstream=True)
    wait_for(lambda: own.post("/v1/records", [FAULTY] * 200).status_code == 429)
    wait_for(lambda: "backlog is full" in messages(own, "requests_refused"))


def test_every_admin_route_refuses_an_unknown_field_or_parameter(own):
    before = own.status()["threshold"]
    for path, methods in own.http.get("/openapi.json").json()["paths"].items():
        for method in methods if path.startswith("/v1/admin") else ():
            in_query = own.http.request(method, path, params={"asset": "pump-1"})
            assert (in_query.status_code, "'asset'" in in_query.text) == (422, True), path
            body = {"asset": "pump-1"} | ({"threshold": 9} if "threshold" in path else {})
            assert own.http.request(method, path, json=body).status_code == 422, path
    assert own.status()["threshold"] == before


@pytest.mark.parametrize("body", [json.dumps(HEALTHY), f"{HEADER}\n{ROW}"])
def test_gzip_needs_no_content_encoding(service, body):
    assert service.post("/v1/records", gzip.compress(body.encode())).json()["accepted"] == 1


def unused(count, separator=","):
    return "".join(f"{separator}c{number}" for number in range(count))


@pytest.mark.parametrize(
    "body",
    [
        lambda: f"{HEADER}{unused(1000)}\n" + "1,2,3,4,5,6\n" * 100_000,
        lambda: f"{HEADER}{unused(1_500_000)}\n{ROW}\n",
        lambda: f"{' '.join(SENSORS)}{unused(1_500_000, ' ')}\n1 2 3 4 5 6\n",
        lambda: (
            "time,asset,tag,value\n" + "".join(f"1,a{n},t{n % 5000},1\n" for n in range(99_000))
        ),
    ],
    ids=["short rows", "wide header", "wide header with spaces", "long"],
)
def test_a_csv_body_of_too_many_cells_is_refused_before_it_is_built(own, body):
    assert own.post("/v1/score", body(), timeout=15).status_code == 413
    assert resident_bytes(own.process.pid, "VmHWM") < 600 * 2**20


@pytest.mark.parametrize(
    ("lines", "skipped"),
    [
        (["0,1"], None),
        (["0,1", "", ",,,,,,", "0,1"], {"empty rows": 2}),
        (["0,1", "0,1", "0,1,7,8"], {"cells beyond the header's columns": 2}),
        (["0,1,7", "0,1", "0,1"], {"cells beyond the header's columns": 1}),
        ([",rpm,l/s,bar,A,C,mm/s", "0,1"], {"lines of titles and units": 1}),
        (["0,1"] * 9 + ["Total,1"], {"rows of totals or repeated headers": 1}),
        (["0,1"] * 9 + ["soon,1"], {"unreadable cells": 1}),
    ],
)
@pytest.mark.parametrize("path", ["/v1/records", "/v1/score"])
def test_the_reply_counts_what_a_csv_body_skips(service, path, lines, skipped):
    rows = (
        x.replace(",1", f",{ROW}").replace("0,", "2026-01-01T08:00:00,", x[:1] == "0")
        for x in lines
    )
    reply = service.post(path, "\n".join([f"time,{HEADER}", *rows]))
    assert (reply.is_success, reply.json().get("skipped")) == (True, skipped)


@pytest.mark.parametrize(
    "body",
    [
        lambda: json.dumps(HEALTHY | {"a" + "\u0301" * 10**6 + "\u0316" * 10**6: 1}),
        lambda: json.dumps(HEALTHY | {"flow": "1" + ",000" * 4 * 10**6 + "x"}),
        lambda: (
            f"{HEADER}\n".replace(",", " ") + "1 2 3 4 5 6\n" * 30_000 + "1" + " " * 10**6 + "2"
        ),
    ],
    ids=["accents", "digits", "spaces"],
)
def test_no_long_text_takes_minutes_to_read(own, body):
    assert own.post("/v1/score", body(), timeout=15).status_code == 200


def test_an_absurd_time_in_arrow_does_not_fail_the_request(service):
    table = pl.DataFrame([HEALTHY] * 2).with_columns(
        time=pl.Series([0, 2**62]).cast(pl.Datetime("ms"))
    )
    assert (
        service.post("/v1/records", table.write_ipc_stream(None).getvalue()).json()["accepted"] == 2
    )


@pytest.mark.parametrize("nest", [lambda x: x, pl.struct, pl.concat_list])
def test_arrow_whose_rows_share_one_long_text_is_refused(own, nest):
    table = pl.DataFrame([HEALTHY] * 20_000)
    table = table.with_columns(id=pl.lit("x" * 20_000, pl.Categorical)).with_columns(
        id=nest(pl.col("id"))
    )
    assert own.post("/v1/score", table.write_ipc_stream(None).getvalue()).status_code == 413


def test_a_long_name_in_csv_or_arrow_hurts_only_its_row(service):
    table = pl.DataFrame([HEALTHY | {"asset": name} for name in ("pump-1", "x" * 257)])
    for body in (table.write_csv(), table.write_ipc_stream(None).getvalue()):
        reply = service.post("/v1/records", body).json()
        assert (reply["accepted"], reply["rejected"][0]["index"]) == (1, 1)
