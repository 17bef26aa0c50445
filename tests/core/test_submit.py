from contextlib import suppress

import httpx
import pytest

from latentwatch import Client, LatentwatchError
from tests.proxy import Proxy
from tests.records import HEALTHY, numbered

WIDE = HEALTHY | {f"spare_{number}": 0 for number in range(400)}


def submit_all(client, records):
    """Holding the buffer's lock makes the records wait together, as behind a slow request."""
    with client._buffer._changed:
        client._buffer._pending += records[:-1]
        client.submit(records[-1])


@pytest.mark.parametrize("was_stored", [False, True])
def test_wide_records_are_stored_once_after_a_request_fails(service, monkeypatch, was_stored):
    before, requests, send = service.status()["records_scored"], [], httpx.Client.send

    def fail_the_second(self, request, **options):
        requests.extend([request] * (request.method == "POST"))
        if len(requests) != 2:
            return send(self, request, **options)
        if was_stored:
            send(self, request, **options)
        raise httpx.ReadError("cut")

    monkeypatch.setattr(httpx.Client, "send", fail_the_second)
    with Client(service.url, detector=service.name, patience=0) as client:
        submit_all(client, numbered(WIDE, 600))
        with suppress(LatentwatchError):
            client.flush()
    assert service.drained()["records_scored"] - before == 600


def test_a_lost_reply_from_redis_stores_nothing_twice(service, redis):
    before = service.status()["records_scored"]
    with (
        Proxy(redis.port) as proxy,
        Client(detector=service.name, redis_url=proxy.url, patience=0) as client,
    ):
        proxy.swallow_replies = True
        submit_all(client, numbered(HEALTHY, 10))
        with suppress(LatentwatchError):
            client.flush()
    assert not proxy.swallow_replies
    assert service.drained()["records_scored"] - before == 10
