"""Idle, stalled and oversized connections cannot keep a sender out, or use up memory."""

import asyncio
import json
import resource
import socket
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from tests.records import HEALTHY
from tests.rig import Service, resident_bytes, wait_for
from tests.service.test_connections import connected, request

MEBIBYTE = 2**20
HEAD = b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def cramped(redis):
    """Like a service under `ulimit -n 1024`. The test's own process needs more files than that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with Service(redis, name="cramped", prefix=["prlimit", "--nofile=1024"]) as service:
        yield service


@pytest.fixture
def dial():
    with ExitStack() as stack:

        def dial(service, first=b""):
            wire = stack.enter_context(socket.create_connection(("127.0.0.1", service.port), 15))
            with suppress(ConnectionError):
                wire.sendall(first)
            return wire

        yield dial


@pytest.mark.parametrize("sent", [b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{"])
def test_a_flood_of_connections_evicts_only_its_own_kind(cramped, dial, sent):
    with connected(cramped) as (send, reply):
        assert (send(request("/v1/records", HEALTHY)), reply())[1][0] == 202
        for _ in range(1020):
            dial(cramped, sent)
        assert httpx.get(f"{cramped.url}/healthz", trust_env=False).status_code == 200
        assert (send(request("/v1/records", HEALTHY)), reply())[1][0] == 202
    wait_for(lambda: "at the limit of 512" in cramped.problems().get("connections_dropped", ""))


def test_stalled_uploads_share_a_budget_of_memory_and_give_way_to_a_sender(cramped, dial):
    before = resident_bytes(cramped.process.pid)
    upload = HEAD + b"Content-Length: %d\r\n\r\n" % (16 * MEBIBYTE) + b" " * (15 * MEBIBYTE)
    first, *_ = [dial(cramped, upload) for _ in range(40)]
    assert cramped.post("/v1/records", json.dumps(HEALTHY) + " " * 15 * MEBIBYTE).is_success
    assert resident_bytes(cramped.process.pid) - before < 300 * MEBIBYTE
    assert first.recv(12) == b"HTTP/1.1 503"
    wait_for(lambda: "bodies in flight" in cramped.problems().get("requests_refused", ""))


@pytest.mark.parametrize(
    "start",
    [
        HEAD + b"X: ",
        b"GET /",
        HEAD + b"a: b\r\n" * 300,
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nTrailer: ",
    ],
)
def test_a_huge_head_is_refused_before_it_is_held(cramped, dial, start):
    wire = dial(cramped, start)
    with pytest.raises(ConnectionError):
        wire.sendall(b"x" * 55 * MEBIBYTE)
    assert wire.recv(12) == b"HTTP/1.1 431"


def test_a_head_of_60_kib_is_read(cramped):
    assert cramped.post("/v1/score", HEALTHY, headers={"Cookie": "x" * 61_440}).is_success


def test_requests_cannot_pile_up_on_one_connection(cramped, dial):
    dial(cramped, b"GET /docs HTTP/1.1\r\n\r\n" * 2000)
    wait_for(lambda: "ahead of their replies" in cramped.problems().get("connections_dropped", ""))


@pytest.fixture
def hasty(monkeypatch):
    """The service's connections in this process, with a time limit that a test can wait for."""
    from latentwatch_service.api import connections

    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    dropped = []
    pool = connections.Connections(dropped.append)

    async def app(scope, receive, send):
        with suppress(ClientDisconnect):
            size = len(await Request(scope, receive).body())
            await asyncio.sleep(1.3 * (scope["path"] == "/slow"))
            content = "x" * 20 * MEBIBYTE if scope["path"] == "/large" else size
            await JSONResponse(content)(scope, receive, send)

    async def serve():
        sweeper = asyncio.create_task(pool.close_stalled())
        await server.serve([listener])
        sweeper.cancel()

    options = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_keep_alive": 75}
    config = uvicorn.Config(app, http=pool.protocol, timeout_graceful_shutdown=1, **options)
    server, runner = uvicorn.Server(config), asyncio.Runner(loop_factory=config.get_loop_factory())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: (runner.run(serve()), runner.close()))
        port = listener.getsockname()[1]
        thread.start()
        yield SimpleNamespace(
            port=port, dropped=dropped, connections=server.server_state.connections
        )
        server.should_exit = True
        thread.join()


def test_stalled_connections_are_closed_but_idle_slow_and_waiting_ones_are_not(hasty, dial):
    idle, waiting = dial(hasty, request("/", 1)), dial(hasty, request("/slow", 1))
    stalled = [dial(hasty, HEAD), dial(hasty, request("/", HEALTHY)[:-1])]
    dial(hasty, request("/large", 1))
    dial(hasty, request("/large", 1, "Connection: close\r\n"))
    with connected(hasty) as (send, reply):
        send(HEAD + b"Content-Length: 40\r\n\r\n")
        for _ in range(40):
            send(b" ")
            time.sleep(0.05)  # the pace of the upload
        assert reply() == (200, 40)
    assert [wire.recv(12) for wire in stalled] == [b"HTTP/1.1 408"] * 2
    assert [wire.recv(12) for wire in (idle, waiting)] == [b"HTTP/1.1 200"] * 2
    wait_for(lambda: len(hasty.connections) == 2)
    assert len(hasty.dropped) == 4
