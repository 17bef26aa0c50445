import math
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from latentwatch import Client, LatentwatchError
from latentwatch.simulator import example_faults, simulate
from latentwatch_service.storage.private_redis import free_port
from tests.records import FAULTY, HEALTHY, numbered, without


def test_a_frame_gives_the_events_that_offline_scoring_predicts(service, model):
    plant = simulate(1500, faults=example_faults(1500), seed=2).with_row_index("id")
    assert service.client.send(plant).accepted == len(plant)
    service.drained()
    offline = model.score(plant)
    events = list(service.client.events())
    assert [event["id"] for event in events] == np.flatnonzero(offline.is_anomaly).tolist()
    assert [event["score"] for event in events] == pytest.approx(
        offline.score[offline.is_anomaly], 1e-5
    )


def test_rejections_are_indexed_over_all_the_requests(service):
    records = numbered(HEALTHY, 2500)
    records[2222] = {"flux": 1}
    records[1111] = without(HEALTHY, "flow")
    for data in (records, pd.DataFrame(records)):
        sent = service.client.send(data)
        assert sent.accepted == 2499
        assert (list(sent.rejected), sent.missing) == ([2222], {1111: ["flow"]})


def test_numpy_scalars_times_and_infinity_survive_the_trip(service):
    record = HEALTHY | {"flow": math.inf, "id": np.int64(7), "time": datetime(2026, 1, 2)}
    service.client.send(record)
    service.drained()
    [event] = service.client.events()
    assert (event["id"], event["time"]) == (7, "2026-01-02T00:00:00")
    assert event["top_sensors"][0]["name"] == "flow"


def test_following_starts_from_now(service):
    service.client.send(FAULTY | {"id": "old"})
    service.drained()
    events = service.client.events(last=0, follow=True)
    service.client.send(FAULTY | {"id": "new"})
    assert next(events)["id"] == "new"


def test_a_service_that_is_not_there_is_reported_at_once():
    with Client(f"127.0.0.1:{free_port()}") as client, pytest.raises(LatentwatchError) as error:
        client.status()
    assert "start it with `latentwatch serve`" in str(error.value)
