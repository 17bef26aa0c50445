"""Plain MQTT, through a real broker."""

import re
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
import trustme

from tests.connectors.plant import SENSORS, Connector, RecordingService
from tests.proxy import Proxy
from tests.rig import Service, reserve_port, run, wait_for

TAGS = "--topic", "plant/{asset}/{sensor}"


def numbered(first, last):
    return [("plant/pump-1/flow", str(number)) for number in range(first, last)]


class OneWayProxy(Proxy):
    """Can lose what the client sends, and can refuse MQTT 5 as an older broker does."""

    is_one_way = is_old = False

    def _relay(self, source, sink, is_reply):
        def send(data):
            if self.is_old and b"MQTT\5" in data:
                source.sendall(b"\x20\2\0\1")  # CONNACK: unacceptable protocol version
            elif is_reply or not self.is_one_way:
                sink.sendall(data)

        lossy = SimpleNamespace(sendall=send, setsockopt=sink.setsockopt, shutdown=sink.shutdown)
        super()._relay(source, lossy, is_reply)


def test_each_kind_of_message_arrives_or_is_counted(broker, recorder, tmp_path):
    broker.publish(("plant/pump-1/current", "5"), ("plant/dead/speed", "1"), retain=True)
    old = {"value": 3, "time": "2020-01-01T00:00:00Z"}
    broker.publish(("plant/pump-2/flow", old), retain=True)
    patterns = *TAGS, "--topic", "plant/{asset}/#", "--topic", "line/unit-{asset}"
    with Connector(broker.url, recorder, tmp_path, *patterns, "--rename", "PT1=pressure") as tool:
        tool.says("Subscribed")
        broker.publish(("plant/pump-1/Speed", "ON"), qos=0)
        broker.publish(
            ("plant/pump-1/PT1", {"value": 2.5, "ts": "2026-01-01 10:00:00", "quality": "Bad"}),
            ("plant/pump-1/motor/temperature", "61,5"),
            ("line/unit-7", {"timestamp": 1767261600000, "data": {"flow": 4, "rssi": -60}}),
            ("line/other", "1"),
            ("plant/pump-1/flow", b"\xff\xfe"),
            ("plant/pump-1/flow", '"\\u001b[31mred"'),
        )

        def set_point_is_sent():
            broker.publish(("plant/pump-1/vibration", "1"))
            return recorder.values("current")

        assert wait_for(set_point_is_sent) == [5]
        assert recorder.values("speed") == [1]
        assert recorder.values("temperature") == [61.5]  # once, although two patterns match
        assert recorder.values("flow") == [None]
        assert {"asset": "7", "time": 1767261600000, "flow": 4} in recorder.records
        bad = {"asset": "pump-1", "time": "2026-01-01 10:00:00", "sensor": "pressure"}
        assert bad | {"value": 2.5, "quality": "Bad"} in recorder.records
        assert abs(recorder.times("speed")[0] - time.time()) < 60

        assert tool.stop() == 0
        for text in (
            "pump-1  temperature = 61.5",
            "seen from 'pump-2', '7': 'speed', 'pressure', 'current', 'temperature', 'vibration'.",
            "1 messages or metrics that match no pattern, such as: line/other",
            "1 unreadable messages, such as: plant/pump-1/flow: it is not text",
            "1 values that are not among the model's sensors, such as: data.rssi",
            r"flow = '\x1b[31mred'",
        ):
            assert text in tool.log
        tool.start()
        tool.says("Subscribed")
        broker.publish(("plant/pump-2/speed", "9"))
        wait_for(lambda: recorder.values("speed", "pump-2"))
        assert [record["time"] for record in recorder.about("flow", "pump-2")] == [old["time"]]
        assert not recorder.values("speed", "dead")


def test_nothing_is_lost_or_doubled_when_anything_restarts(broker, tmp_path):
    """The values have no times, so only the connector can tell that one is a repeat."""
    with RecordingService() as service, Connector(broker.url, service, tmp_path, *TAGS) as tool:
        tool.says("Readings wait on disk").says("Subscribed")
        broker.publish(*numbered(0, 500))
        service.lose_replies = True
        service.start()
        wait_for(lambda: service.repeats)

        publisher = threading.Thread(target=broker.publish, args=numbered(500, 4000))
        publisher.start()
        tool.stop(signal.SIGKILL)
        publisher.join()
        broker.restart()
        service.lose_replies = False
        tool.start()
        wait_for(lambda: len(service.records) > 600)
        tool.restart(signal.SIGKILL)
        tool.says("Subscribed")

        service.stop()
        broker.publish(*numbered(4000, 5000))
        broker.restart()
        broker.publish(*numbered(5000, 5100))
        service.start()
        wait_for(lambda: 5099 in service.values("flow"))
        assert service.values("flow") == list(range(5100))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_lost_acknowledgement_doubles_nothing(is_old, broker, recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(OneWayProxy, "is_old", is_old)
    with (
        OneWayProxy(broker.port) as proxy,
        Connector(proxy.url.replace("redis", "mqtt"), recorder, tmp_path, *TAGS) as tool,
    ):
        tool.says("Subscribed")
        proxy.is_one_way = True
        broker.publish(*[("plant/pump-1/flow", "1")] * 5)
        wait_for(lambda: len(recorder.records) == 5)
        tool.stop(signal.SIGKILL)
        proxy.is_one_way = False
        broker.publish(("plant/pump-1/flow", "1"), ("plant/pump-1/flow", "2"))
        tool.start()
        wait_for(lambda: 2 in recorder.values("flow"))
        assert recorder.values("flow") == [1] * 6 + [2]
        assert ("(p2, c0" in broker.log) == is_old  # how Mosquitto logs MQTT 3.1.1


def test_a_full_spool_drops_the_oldest_and_says_how_many(broker, tmp_path):
    options = *TAGS, "--spool-mb", 0.07
    with RecordingService() as service, Connector(broker.url, service, tmp_path, *options) as tool:
        tool.says("Subscribed")
        broker.publish(*numbered(0, 2500))
        tool.says("because the spool is full")
        service.start()
        wait_for(lambda: 2499 in service.values("flow"))
        tool.stop()
        dropped = int(re.findall(r"([\d,]+) readings dropped", tool.log)[-1].replace(",", ""))
        assert dropped + len(service.records) == 2500
        assert service.values("flow") == sorted(service.values("flow"))


def test_two_connectors_on_one_machine_keep_apart(broker, recorder, tmp_path):
    with (
        RecordingService().start() as other,
        Connector(broker.url, recorder, tmp_path, *TAGS) as first,
        Connector(broker.url, other, tmp_path, *TAGS) as second,
    ):
        first.says("Subscribed")
        second.says("Subscribed")
        twin = run("connect", broker.url, "--url", other.url, "--data-dir", tmp_path, *TAGS)
        assert twin.returncode == 2 and "already running" in twin.stderr
        broker.publish(*numbered(0, 50))
        wait_for(lambda: recorder.values("flow") == other.values("flow") == list(range(50)))
        assert "Trying again" not in first.log + second.log


def test_tls_certificates_and_passwords(mosquitto, recorder, tmp_path):
    authority, port, secret = trustme.CA(), reserve_port(), "s3cr/et@x"
    authority.cert_pem.write_to_path(trust := tmp_path / "ca.pem")
    for name in ("127.0.0.1", "connector"):
        pair = authority.issue_cert(name)
        pair.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        pair.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    subprocess.run(["mosquitto_passwd", "-b", "-c", tmp_path / "users", "anna", secret], check=True)
    settings = [f"password_file {tmp_path}/users"]
    settings += [f"listener {port} 127.0.0.1", f"cafile {trust}", "require_certificate true"]
    settings += [f"certfile {tmp_path}/127.0.0.1.pem", f"keyfile {tmp_path}/127.0.0.1.key"]
    own = "--certificate", tmp_path / "connector.pem", "--key", tmp_path / "connector.key"
    shared = *TAGS, *own, "--url", recorder.url, "--data-dir", tmp_path
    with mosquitto(*settings) as broker:
        for options, remedy in (((), "--trust"), (("--trust", trust), "--username")):
            result = run("connect", f"mqtts://anna:wrong-word@127.0.0.1:{port}", *shared, *options)
            assert result.returncode == 2 and remedy in result.stderr
            assert "wrong-word" not in result.stdout + result.stderr
        url, env = f"mqtts://anna@127.0.0.1:{port}", {"LATENTWATCH_SOURCE_PASSWORD": secret}
        with Connector(url, recorder, tmp_path, *TAGS, *own, "--trust", trust, env=env) as tool:
            tool.says("Subscribed")
            broker.publish(*numbered(0, 300))
            wait_for(lambda: recorder.values("flow") == list(range(300)))
            assert secret not in tool.log


def test_topics_are_listed_as_text(broker):
    broker.publish(("plant/pump-1/flow", "55.1"), ("plant/note", "\x1b[2J[bold]"), retain=True)
    result = run("connect", broker.url, "--list", "--listen", 0.5)
    assert [line.split() for line in result.stdout.splitlines()] == [
        ["plant/note", "retained", r"\x1b[2J[bold]"],
        ["plant/pump-1/flow", "retained", "55.1"],
    ]


def test_simulated_pumps_are_scored_once_through_a_restart(broker, redis, name, tmp_path):
    port = reserve_port()
    address = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    with Connector(broker.url, address, tmp_path, *TAGS) as tool:
        with Service(redis, "--port", port, name=name) as service:
            tool.says("Subscribed").says("Sending to")
            service.stop(signal.SIGKILL)
        options = "--seconds", 200, "--pumps", 1, "--faults", "--pace", 400
        published = run("simulate", "--mqtt", broker.url, *options)
        assert "Published 200 simulated records" in published.stdout, published.stderr
        tool.restart(signal.SIGKILL)
        broker.publish((f"plant/{'x' * 300}/flow", "1"))
        with Service(redis, "--port", port, name=name) as service:
            wait_for(lambda: service.status()["records_scored"] >= 200)
            assert tool.says("records rejected by the service").stop() == 0
            assert service.drained()["records_scored"] == 200
            opened = next(iter(service.client.incidents()))
            assert (opened["kind"], opened["asset"]) == ("anomaly", "pump-1")
            assert f"{200 * len(SENSORS):,} accepted" in tool.log
