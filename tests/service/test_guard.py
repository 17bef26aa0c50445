import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.records import FAULTY, HEALTHY
from tests.rig import ADMIN, ADMIN_TOKEN, Service, resident_bytes

API = {"Authorization": "Bearer api-secret-77aa"}
MEBIBYTE = 2**20


def capped(redis, name):
    """With an API token, and with a cap on its memory."""
    cap = ["prlimit", f"--data={1024 * MEBIBYTE}"]
    return Service(redis, "--api-token", "api-secret-77aa", name=name, prefix=cap)


@pytest.fixture(scope="module")
def closed(redis):
    with capped(redis, "closed") as service:
        yield service


def test_with_an_api_token_only_health_metrics_and_docs_are_open(closed):
    paths = closed.http.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        for method in methods:
            statuses = [
                closed.http.request(method, path, json=HEALTHY, headers=headers).status_code == 401
                for headers in ({}, API, ADMIN)
            ]
            assert statuses == [path.startswith("/v1"), path.startswith("/v1/admin"), False], path
    assert "api-secret" not in closed.log
    assert ADMIN_TOKEN not in closed.log


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.com", "Origin": "http://example.com"},
        {"Host": "127.0.0.1.example.com"},
    ],
)
def test_another_sites_page_can_neither_write_nor_read(service, headers):
    assert service.post("/v1/records", FAULTY, headers=headers).status_code == 403
    assert service.http.get("/v1/anomalies", headers=headers).status_code == 403


def test_the_services_own_pages_can(service):
    assert service.post("/v1/score", FAULTY, headers={"Origin": service.url}).status_code == 200


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (lambda: gzip.compress(bytes(64 * MEBIBYTE)) * 64, {"Content-Encoding": "gzip"}, 413),
        (lambda: b"not gzip", {"Content-Encoding": "gzip"}, 422),
        (lambda: b"{}", {"Content-Encoding": "br"}, 415),
        (lambda: b"[" * 400_000, {}, 422),
        (lambda: b'{"x":' * 100_000, {}, 422),
        (lambda: b"[" + b"{}," * 5_000_000 + b"{}]", {}, 413),
        (lambda: b"[" + b"1," * 8_000_000 + b"1]", {}, 413),
        (lambda: bytes(17 * MEBIBYTE), {}, 413),
        (lambda: (bytes(MEBIBYTE) for _ in range(17)), {}, 413),
        (lambda: json.dumps(FAULTY | {"asset": "x" * MEBIBYTE}), {}, 422),
    ],
)
def test_input_past_a_limit_is_refused_briefly_and_within_the_memory_cap(
    closed, body, headers, status
):
    reply = closed.http.post("/v1/records", content=body(), headers=API | headers, timeout=10)
    assert reply.status_code == status
    assert len(reply.content) < 1000
    assert resident_bytes(closed.process.pid, "VmHWM") < 400 * MEBIBYTE


def test_a_huge_entry_becomes_a_short_dead_letter(closed, redis):
    redis.client.xadd(closed.key("records"), {"body": b"x" * 40 * MEBIBYTE})
    closed.drained()
    [letter] = closed.client.dead_letters(last=1)
    assert (letter["reason"], letter["cut"]) == ("the entry is over 16 MiB", True)
    assert len(letter["original"]) < 40_000
    assert resident_bytes(closed.process.pid, "VmHWM") < 600 * MEBIBYTE


def test_a_million_distinct_assets_fit_in_the_memory_cap(redis, name):
    import polars as pl

    fleet = pl.select(asset=pl.format("pump-{}", pl.int_range(1_000_000)), **HEALTHY)
    with capped(redis, name) as service:  # its own, for the peak is the whole process's
        service.client.send(fleet)
        assert service.drained(60)["records_scored"] == len(fleet)
        assert resident_bytes(service.process.pid, "VmHWM") < 700 * MEBIBYTE
        assert "pump-" not in service.http.get("/metrics").text


def test_schemathesis_finds_no_server_error(redis, name, tmp_path):
    with Service(redis, name=name) as service:
        result = subprocess.run(
            [
                *(
                    Path(sys.executable).with_name("schemathesis"),
                    "run",
                    f"{service.url}/openapi.json",
                ),
                *(
                    "--header",
                    f"Authorization: Bearer {ADMIN_TOKEN}",
                    "--seed",
                    "1",
                    "--max-examples",
                    "25",
                ),
                *(
                    "--checks",
                    "not_a_server_error,status_code_conformance,response_schema_conformance",
                ),
                *("--phases", "examples,coverage,fuzzing"),
            ],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        assert result.returncode == 0, result.stdout
        assert "Traceback" not in service.log
