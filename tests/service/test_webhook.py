import asyncio
import json
import signal
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate

import pytest
from standardwebhooks import Webhook as Verifier

from latentwatch import LatentwatchError
from latentwatch.simulator import Fault, simulate
from latentwatch_service.detector.detector import Detector
from latentwatch_service.outputs import delivery, webhook
from latentwatch_service.storage import connection, private_redis
from latentwatch_service.storage.deliveries import Progress
from latentwatch_service.storage.store import Store
from tests.inprocess import run_async
from tests.receiver import Receiver
from tests.rig import RedisServer, Service, wait_for

SECRET = "whsec_c2VjcmV0"


class Stream:
    """A detector's incidents. The event `a-2` is the second entry of the incident `a`."""

    def __init__(self, server, name):
        self.client, self.prefix = server.client, f"latentwatch:{{{name}}}:"
        self.client.hsetnx(self.prefix + "state", "webhook", "0-0")

    def add(self, *events, days_old=0):
        entry_id = f"{int(time.time() - days_old * 86_400) * 1000}-*" if days_old else "*"
        pipeline = self.client.pipeline()
        for event in events:
            entry = {"event_id": event, "incident_id": event.partition("-")[0], "state": "opened"}
            pipeline.xadd(self.prefix + "incidents", {"body": json.dumps(entry)}, entry_id)
        return pipeline.execute()[-1]

    @property
    def cursor(self):
        return self.client.hget(self.prefix + "state", "webhook")

    @property
    def set_aside(self):
        return self.client.hlen(self.prefix + "retries:webhook")


@pytest.fixture
def stream(redis, name):
    return Stream(redis, name)


@pytest.fixture
def delivering(redis, name, model, monkeypatch):
    """Run the delivery loop alone, in a thread. It yields a function that lists the problems."""
    monkeypatch.setattr(delivery, "POLL_SECONDS", 0.02)

    @contextmanager
    def start(url, server=redis):
        stop, detectors = threading.Event(), []

        async def run():
            async with connection.connect(server.url) as client:
                detectors.append(Detector(name, model, Store(client, name, "one", 1000, 2**20)))
                endpoint = webhook.Webhook.of(url, SECRET)
                task = asyncio.create_task(webhook.deliver(endpoint, detectors[0]))
                await asyncio.to_thread(stop.wait)
                assert not task.done()
                while task.cancel():
                    await asyncio.wait([task], timeout=1)

        def problems():
            return {x.kind: x.message for x in wait_for(lambda: detectors)[0].problems.current()}

        thread = threading.Thread(target=asyncio.run, args=[run()])
        thread.start()
        try:
            yield problems
            assert thread.is_alive()
        finally:
            stop.set()
            thread.join()
        assert "webhook_failing" not in problems()  # it is now for another replica to report

    return start


def serve(redis, name, receiver):
    return Service(redis, "--webhook", receiver.url, "--webhook-secret", SECRET, name=name)


def test_the_webhook_is_signed_and_retried_and_never_delays_scoring(redis, name, tmp_path):
    worn = simulate(900, faults=[Fault("worn bearing", "pump-2", 300, 600)], seed=4)
    may_answer = threading.Event()
    with (
        Receiver(lambda _: 204 if may_answer.wait(30) and receiver.calls[1:] else 500) as receiver,
        Service(redis, "--webhook", receiver.url, "--data-dir", tmp_path, name=name) as service,
    ):
        service.client.send(worn[:1800])
        wait_for(lambda: receiver.calls)
        service.client.send(worn[1800:])
        assert service.drained()["records_scored"] == len(worn)
        may_answer.set()
        wait_for(lambda: service.metric("webhook_deliveries_total") == 2)
        assert service.metric("webhook_failures_total") == 1
        assert "hush" not in service.log
    verifier = Verifier((tmp_path / "webhook-secret").read_text().strip())
    kinds = [verifier.verify(call.body, call.headers)["type"] for call in receiver.calls]
    assert kinds == ["incident.opened", "incident.opened", "incident.closed"]
    assert len({call.id for call in receiver.calls}) == 2


def test_a_refused_entry_is_passed_by_all_others_and_outlives_a_kill(redis, name, stream):
    with Receiver(lambda call: 400 if call.id == "a-1" else 204) as receiver:
        with serve(redis, name, receiver) as service:
            last = stream.add("a-1", "b-1", "a-2", "b-2")
            wait_for(lambda: stream.cursor == last)
            assert "400" in wait_for(lambda: service.problems().get("webhook_failing"))
            wait_for(lambda: stream.set_aside == 1)
            assert receiver.taken == ["b-1", "b-2", "a-2"]
            assert "hush" not in service.log + str(service.status())
            service.stop(signal.SIGKILL)
        redis.client.delete(*map(service.key, ("replicas", "lease:0", "incidents")))
        receiver.answer = lambda _: 204
        with serve(redis, name, receiver):
            wait_for(lambda: stream.set_aside == 0)
    assert receiver.taken == ["b-1", "b-2", "a-2", "a-1"]


def test_a_refused_entry_is_passed_by_a_later_one_of_its_own_incident(stream, delivering):
    stream.add("a-1", "a-2")
    with (
        Receiver(lambda call: 400 if call.id == "a-1" else 204) as receiver,
        delivering(receiver.url),
    ):
        wait_for(lambda: receiver.taken == ["a-2"])


@pytest.mark.parametrize("reply", [500, 502, b"HTTP/1.1 200 OK\r\nendless: "])
def test_an_entry_that_fails_alone_is_passed_and_retried(stream, delivering, monkeypatch, reply):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(delivery, "LONGEST_PAUSE", 0.1)
    with (
        Receiver(lambda call: reply if call.id == "a" else 204) as receiver,
        delivering(receiver.url) as problems,
    ):
        stream.add("a")
        wait_for(lambda: receiver.calls)
        stream.add("b", "c")
        wait_for(lambda: "c" in receiver.taken and "webhook_failing" in problems())
        receiver.answer = lambda _: 204
        wait_for(lambda: not problems())
    assert receiver.taken == ["b", "c", "a"]


def test_a_reply_whose_body_never_ends_counts_by_its_status(stream, delivering):
    last = stream.add("a", "b")
    endless = b"HTTP/1.1 200 OK\r\ncontent-length: 99999999\r\n\r\n"
    with Receiver(lambda _: endless) as receiver, delivering(receiver.url):
        wait_for(lambda: stream.cursor == last)
    assert [call.id for call in receiver.calls] == ["a", "b"]


@pytest.mark.parametrize(("status", "most_calls"), [(500, 9), (429, 1), (502, 1), (504, 1)])
def test_a_receiver_that_is_down_is_spared_and_then_gets_all_in_order(
    stream, delivering, status, most_calls
):
    events = [f"e{number}" for number in range(50)]
    stream.add(*events, days_old=2)

    def answer(call):
        is_down = (call.id != "e0" and not receiver.taken) or len(receiver.calls) == 1
        return status if is_down else 204

    with Receiver(answer) as receiver, delivering(receiver.url) as problems:
        wait_for(lambda: len(receiver.taken) == 50 and not problems())
    assert receiver.taken == events
    assert len(receiver.calls) - 50 <= most_calls
    assert receiver.calls[-50].at - receiver.calls[0].at > 0.7


def test_a_refused_entry_does_not_hold_back_those_that_failed_in_an_outage(stream, delivering):
    stream.add("a", "b", "c")
    with (
        Receiver(lambda call: 204 if call.id != "a" and receiver.calls[3:] else 500) as receiver,
        delivering(receiver.url),
    ):
        wait_for(lambda: receiver.taken == ["b", "c"], 10)


def test_a_receiver_that_cannot_be_reached_loses_nothing(stream, delivering, caplog):
    port = private_redis.free_port()
    stream.add("a", "b", "c", days_old=2)
    with delivering(f"http://127.0.0.1:{port}/hush") as problems:
        assert "cannot be reached" in wait_for(problems)["webhook_failing"]
        with Receiver(port=port) as receiver:
            wait_for(lambda: len(receiver.taken) == 3 and not problems())
    assert receiver.taken == ["a", "b", "c"]
    assert "hush" not in caplog.text


def test_retry_after_pauses_every_entry(stream, delivering):
    stream.add("a", "b")
    with (
        Receiver(lambda _: 204 if receiver.calls[1:] else (503, {"retry-after": "2"})) as receiver,
        delivering(receiver.url),
    ):
        wait_for(lambda: receiver.taken == ["a", "b"])
    assert receiver.calls[1].at - receiver.calls[0].at > 1.99


def test_retry_after_is_seconds_or_a_date_and_is_capped():
    assert 60 < webhook.retry_after(formatdate(time.time() + 120, usegmt=True)) <= 120
    assert webhook.retry_after("9" * 400) == webhook.LONGEST_RETRY_AFTER
    for header in ("", "soon", "-5", "nan", formatdate(0), "Sun, 06 Nov 99999 08:49:37 GMT"):
        assert webhook.retry_after(header) == 0


def test_after_410_nothing_is_posted_until_a_restart(stream, delivering, monkeypatch):
    monkeypatch.setattr(delivery, "LONGEST_PAUSE", 0.01)
    stream.add("a", "b")
    with Receiver(lambda _: 204 if receiver.calls[1:] else 410) as receiver:
        with delivering(receiver.url) as problems:
            wait_for(lambda: "until the service restarts" in str(problems()))
            time.sleep(0.3)  # many pauses, in which nothing may happen
        assert len(receiver.calls) == 1
        with delivering(receiver.url):
            wait_for(lambda: receiver.taken == ["a", "b"])


def test_an_entry_is_given_up_only_after_a_try_and_is_counted(stream, delivering):
    stream.add("a-1", "a-2", "b", days_old=2)
    with (
        Receiver(lambda call: 400 if call.id in ("a-1", "c") else 204) as receiver,
        delivering(receiver.url) as problems,
    ):
        wait_for(lambda: receiver.taken == ["b", "a-2"])
        stream.add("c", days_old=1.5)
        wait_for(lambda: problems()["webhook_dropped"].startswith("2 incident entries"))
        wait_for(lambda: "webhook_failing" not in problems() and stream.set_aside == 0)


def test_the_entries_set_aside_are_bounded(stream, delivering, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_SET_ASIDE", 3)
    last = stream.add(*(f"bad{number}" for number in range(12)), "good")
    with (
        Receiver(lambda call: 204 if call.id == "good" else 400) as receiver,
        delivering(receiver.url) as problems,
    ):
        wait_for(lambda: stream.cursor == last and stream.set_aside == 3)
        assert problems()["webhook_dropped"].startswith("9 incident entries")


def test_damaged_entries_are_counted_and_passed(stream, delivering):
    for body in (b"\xff", b"[]", b"{}", b'{"event_id": 1}', b'{"x":' + b"[" * 100_000):
        stream.client.xadd(stream.prefix + "incidents", {"body": body})
    stream.add("a")
    with Receiver() as receiver, delivering(receiver.url) as problems:
        wait_for(lambda: receiver.taken == ["a"])
        assert problems()["webhook_dropped"].startswith("5 incident entries")


def test_a_bad_proxy_variable_is_a_problem(stream, delivering, monkeypatch):
    monkeypatch.setenv("http_proxy", "nonsense://127.0.0.1")
    stream.add("a")
    with Receiver() as receiver, delivering(receiver.url) as problems:
        assert "proxy" in wait_for(problems)["webhook_failing"]


@pytest.mark.parametrize("url", ["ftp://127.0.0.1/hush", "http://[hush", "http://127.0.0.1:hush"])
def test_a_bad_address_is_refused_without_being_shown(url):
    with pytest.raises(
        LatentwatchError, match=r"^--webhook must be an http:// or https:// address$"
    ):
        webhook.Webhook.of(url, SECRET)


@pytest.mark.parametrize("setting", ["maxmemory", "min-replicas-to-write"])
def test_each_entry_is_posted_once_while_redis_refuses_writes(name, delivering, setting):
    with RedisServer('save ""') as server, Receiver() as receiver:
        stream = Stream(server, name)
        last = stream.add("a", "b", "c")
        server.client.config_set(setting, 1)
        with delivering(receiver.url, server):
            wait_for(lambda: "c" in receiver.taken, 10)
            if setting != "maxmemory":
                wait_for(lambda: "errorstat_NOREPLICAS" in server.client.info("errorstats"))
                server.client.config_set(setting, 0)
            wait_for(lambda: stream.cursor == last)
        assert receiver.taken == ["a", "b", "c"]


def test_a_replica_that_is_behind_does_not_move_the_cursor_back(redis, name, stream):
    async def overlap():
        async with connection.connect(redis.url) as client:
            store = Store(client, name, "one", 1000, 2**20)
            ahead, behind = Progress(store, "webhook"), Progress(store, "webhook")
            ahead.finish("10-0")
            behind.set_aside("9-0", b"{}")
            await ahead.save()
            await behind.save()
            await behind.register()

    run_async(overlap())
    assert (stream.cursor, stream.set_aside) == (b"10-0", 0)


def test_a_backlog_goes_in_order_over_a_kept_connection(stream, delivering):
    events = [f"e{number}" for number in range(1500)]
    last = stream.add(*events)
    with Receiver() as receiver, delivering(receiver.url):
        wait_for(lambda: stream.cursor == last, 120)
    assert receiver.taken == events
    assert len({call.port for call in receiver.calls}) < 50


def test_an_entry_that_a_new_primary_wrote_behind_the_cursor_is_delivered(stream, delivering):
    with Receiver(lambda _: 204) as receiver, delivering(receiver.url):
        stream.add("of the old primary")
        wait_for(lambda: receiver.taken)
        stream.client.delete(stream.prefix + "incidents")
        stream.add("of the new primary", days_old=10 / 86_400)
        wait_for(lambda: receiver.taken[1:] == ["of the new primary"])
