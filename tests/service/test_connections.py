"""Requests as they come on the wire: repeated, split and pipelined."""

import json
import signal
import socket
from contextlib import contextmanager

import pytest

from tests.records import FAULTY, HEALTHY, without
from tests.rig import Service, wait_for


def request(path, content, extra=""):
    body = json.dumps(content)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@contextmanager
def connected(service):
    """A function that sends bytes, and one that reads a reply's status and content."""

    def reply():
        if not (first := replies.readline()):
            return None
        head = list(iter(replies.readline, b"\r\n"))
        length = next(int(line.split()[1]) for line in head if line.startswith(b"content-length"))
        return int(first.split()[1]), json.loads(replies.read(length))

    with (
        socket.create_connection(("127.0.0.1", service.port), 15) as wire,
        wire.makefile("rb") as replies,
    ):
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield wire.sendall, reply


@pytest.mark.parametrize("path", ["/v1/score", "/v1/records"])
def test_repeated_split_and_pipelined_requests_get_the_answers_of_a_new_connection(service, path):
    contents = [HEALTHY, FAULTY, without(FAULTY, "flow"), {}, "no record", [HEALTHY, {}] * 3000]
    requests, expected = [request(path, content) for content in contents], []
    for one in requests:
        with connected(service) as (send, reply):
            expected.append((send(one), reply())[1])
    with connected(service) as (send, reply):
        assert [(send(one), reply())[1] for one in requests] == expected
        for cut in (20, requests[1].index(b"{"), -1):
            assert (send(requests[1][:cut]), send(requests[1][cut:]), reply())[2] == expected[1]
        send(b"".join(requests[:5]) * 20)
        assert [reply() for _ in range(100)] == expected[:5] * 20
    service.drained()


def test_every_request_of_a_connection_is_authenticated(service):
    own, foreign = (request("/v1/score", FAULTY, x) for x in ("", "Origin: http://example.com\r\n"))
    with connected(service) as (send, reply):
        for one, status in [(own, 200), (own, 200), (foreign, 403), (foreign, 403)] * 2:
            assert (send(one), reply())[1][0] == status
        send(foreign + own)
        assert [reply()[0], reply()[0], (send(foreign), reply())[1][0]] == [403, 200, 403]


def test_a_repeated_idempotency_key_stores_once(service):
    before, keyed = service.drained()["records_scored"], "Idempotency-Key: again\r\n"
    with connected(service) as (send, reply):
        for record, status in [(HEALTHY, 202), (HEALTHY, 202), (FAULTY, 409)]:
            assert (send(request("/v1/records", record, keyed)), reply())[1][0] == status
    assert service.drained()["records_scored"] == before + 1


def test_a_stop_waits_for_a_request_that_is_half_sent(redis, name):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", service.port))

    one = request("/v1/records", HEALTHY)
    with Service(redis, name=name) as service, connected(service) as (send, reply):
        assert (send(one), reply())[1][0] == 202
        send(one[:-5])
        service.status()  # by its reply, the service has read the bytes before
        service.process.send_signal(signal.SIGTERM)
        wait_for(refuses_connections)
        assert (send(one[-5:]), reply()[0], reply())[1:] == (202, None)
        assert service.process.wait(10) == 0
