"""The options of a Redis URL, and a client that writes straight to Redis."""

import pytest
import redis.asyncio as asyncio_redis

from latentwatch import Client
from latentwatch.errors import LatentwatchError
from latentwatch.streams.connect import make_clients
from tests.records import FAULTY, numbered
from tests.rig import Service


def test_url_options_that_reshape_replies_have_no_effect(redis, name):
    url = f"{redis.url}?protocol=3&decode_responses=True&legacy_responses=no&max_connections=1"
    with Service(url, name=name) as service, Client(redis_url=url, detector=name) as direct:
        direct.send(numbered(FAULTY, 3))
        assert service.drained()["anomalies"] == 3
        assert len(list(direct.consume("group", follow=False))) == 3


@pytest.mark.parametrize("form", ["redis://h", "redis+sentinel://h/plant", "redis+cluster://h"])
@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("secret=1", "unknown option"),
        ("socket_timeout=0.1", "2 seconds or more"),
        ("ssl_secret=1", "cannot be read"),
    ],
)
def test_a_url_option_that_cannot_work_is_refused(form, option, words):
    with pytest.raises(LatentwatchError, match=words) as error:
        make_clients(f"{form}?{option}", asyncio_redis)
    assert "secret" not in str(error.value)


def test_a_direct_client_obeys_the_backlog_limit_of_the_service(redis, name):
    with Service(redis, "--max-backlog", 5, name=name) as service:
        service.stop()
    with Client(redis_url=redis.url, detector=name, patience=0) as direct:
        direct.send(numbered(FAULTY, 5))
        with pytest.raises(LatentwatchError, match="backlog is full"):
            direct.send(FAULTY)
