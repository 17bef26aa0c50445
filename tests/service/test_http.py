import gzip
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latentwatch.simulator import example_faults, simulate
from tests.records import FAULTY, HEALTHY, numbered, without
from tests.rig import bodies, wait_for


def test_score_agrees_with_the_library_and_stores_nothing(service, model):
    plant = simulate(250, faults=example_faults(250), seed=4)
    before = service.status()["records_scored"]
    reply = service.post("/v1/score", plant.write_json()).json()
    expected = model.score(plant)
    assert reply["threshold"] == model.threshold
    assert reply["score"] == pytest.approx(expected.score, 1e-5)
    assert reply["reconstruction_error"] == pytest.approx(expected.reconstruction_error, 1e-5)
    assert reply["is_anomaly"] == expected.is_anomaly.tolist()
    assert service.drained()["records_scored"] == before


def test_score_has_null_at_a_rejected_index(service):
    reply = service.post("/v1/score", [HEALTHY, {"flow": "?!"}, FAULTY]).json()
    assert reply["is_anomaly"] == [False, None, True]
    assert reply["score"][1] is reply["reconstruction_error"][1] is None
    assert [item["index"] for item in reply["rejected"]] == [1]


def test_missing_sensors_are_named_in_the_reply_the_event_and_the_metrics(service):
    records = [HEALTHY, without(FAULTY, "flow") | {"current": None}]
    for path in ("/v1/score", "/v1/records"):
        assert service.post(path, records).json()["missing"] == [
            {"index": 1, "sensors": ["flow", "current"]}
        ]
    service.drained()
    [event] = service.client.events()
    assert (event["missing"], event["top_sensors"][0]["name"]) == (["flow", "current"], "vibration")
    assert (
        'missing_readings_total{detector="shared",sensor="current"}'
        in service.http.get("/metrics").text
    )


def test_concurrent_requests_each_get_their_own_answer(service):
    def ask(number):
        record = HEALTHY | {"vibration": "x" if number % 7 == 0 else 3 + number}
        scores = service.post("/v1/score", [record] * (1 + number % 5)).json()["score"]
        return np.array(scores, float)

    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(ask, range(200)))
    for number, scores in enumerate(together):
        np.testing.assert_allclose(scores, ask(number), 1e-5, strict=True)


def test_a_flagged_record_becomes_an_event_that_names_the_sensor(service, redis, model):
    record = FAULTY | {"id": "r1", "asset": "pump-9", "time": "2026-03-01T10:00:00Z"}
    reply = service.post("/v1/records", [HEALTHY, record])
    assert (reply.status_code, reply.json()) == (202, {"accepted": 2, "rejected": []})
    service.drained()
    [event] = bodies(redis, service.key("anomalies"))
    assert {key: event[key] for key in ("id", "asset", "time")}.items() <= record.items()
    assert (event["model"], event["threshold"]) == (model.id, model.threshold)
    assert event["score"] > event["threshold"]
    top, shares = event["top_sensors"][0], [sensor["share"] for sensor in event["top_sensors"]]
    assert (top["name"], top["value"]) == ("vibration", FAULTY["vibration"])
    assert top["expected"] == pytest.approx(HEALTHY["vibration"], abs=0.6)
    assert shares == sorted(shares, reverse=True)


def test_one_bad_record_among_a_thousand_fails_alone(service):
    records = numbered(FAULTY, 1000)
    records[500] = FAULTY | {"asset": ["oops"]}
    before = service.metric("records_rejected_total")
    reply = service.post("/v1/records", records)
    assert (reply.status_code, reply.json()["accepted"]) == (202, 999)
    service.drained()
    assert [event["id"] for event in service.client.events()] == [*range(500), *range(501, 1000)]
    assert service.metric("records_rejected_total") == before + 1


@pytest.mark.parametrize("path", ["/v1/records", "/v1/score"])
@pytest.mark.parametrize(
    ("body", "message"),
    [({"flux": 1}, "no value for 'speed'"), (b"{", "not JSON"), (b"", "not JSON")],
)
def test_nothing_usable_is_a_422_with_the_cause(service, path, body, message):
    reply = service.post(path, body)
    assert reply.status_code == 422
    assert message in reply.json()["detail"]


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", "gzip"])
def test_json_is_taken_however_it_is_labelled(service, kind):
    body, headers = json.dumps(FAULTY).encode(), {"Content-Type": kind}
    if kind == "gzip":
        body, headers = gzip.compress(body), {"Content-Encoding": "gzip"}
    assert service.post("/v1/score", body, headers=headers).json()["is_anomaly"] == [True]


def test_a_broken_reading_is_an_event_and_leaves_the_metrics_finite(service):
    service.post("/v1/records", [HEALTHY | {"flow": 1e39}, HEALTHY | {"speed": math.inf}])
    service.drained()
    events = list(service.client.events())
    assert [event["top_sensors"][0]["name"] for event in events] == ["flow", "speed"]
    assert all(math.isfinite(event["score"]) for event in events)
    assert service.metric("score_sum") < 1e12


def test_a_retry_with_the_same_key_stores_nothing_twice(service, name):
    def post(records):
        return service.post("/v1/records", records, headers={"Idempotency-Key": name})

    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(post, [numbered(FAULTY, 3)] * 8))
    assert [reply.json()["accepted"] for reply in replies] == [3] * 8
    assert post(FAULTY).status_code == 409
    service.drained()
    assert [event["id"] for event in service.client.events()] == [0, 1, 2]


def test_status_and_metrics_count_what_happened(service, model):
    names = [
        "records_scored_total",
        "anomalies_total",
        "score_count",
        "verdict_delay_seconds_count",
    ]
    before, counted = service.status(), [service.metric(name) for name in names]
    service.post("/v1/records", [HEALTHY] * 9 + [FAULTY])
    after = service.drained()
    wait_for(lambda: service.metric(names[0]) > counted[0])  # counted just after the commit
    assert [after[key] - before[key] for key in ("records_scored", "anomalies")] == [10, 1]
    assert [service.metric(n) - old for n, old in zip(names, counted, strict=True)] == [
        10,
        1,
        10,
        10,
    ]
    assert service.metric("threshold") == model.threshold
    assert service.metric("backlog_age_seconds") == 0
    assert service.metric("batch_size_count") == service.metric("inference_seconds_count") > 0
    assert after["device"] == "cpu"
    assert 'device="cpu"' in service.http.get("/metrics").text
    assert "device cpu" in service.log
    assert [service.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]


def test_the_api_page_works_offline_and_its_example_is_accepted(service, page):
    page.goto(f"{service.url}/docs")
    page.get_by_text("Score Records").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    assert "is_anomaly" in page.locator(".live-responses-table .microlight").first.inner_text()
