"""Sparkplug B, through a real broker. Payloads are encoded here, not by the product's schema."""

import signal
import struct
import time

import pytest

from latentwatch.connectors.address import read_address
from latentwatch.connectors.mqtt import sparkplug_payloads
from latentwatch.connectors.mqtt.broker import Broker
from tests.connectors.plant import Connector
from tests.rig import wait_for

INT8, INT16, INT32, INT64, UINT32, UINT64, DOUBLE, BOOLEAN = 1, 2, 3, 4, 7, 8, 10, 11
AHEAD = 7200  # seconds by which the edge node's clock is fast


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if value is None:
        return b""
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def metric(name=None, alias=None, datatype=None, value=None, at=None, more=b""):
    place = 13 if isinstance(value, float) else 11 if datatype in (INT64, UINT64) else 10
    head = field(1, name and name.encode()) + field(2, alias) + field(3, at and int(at * 1000))
    return field(2, head + field(4, datatype) + field(place, value) + more)


def message(kind, sequence, *metrics, device=None):
    topic = "/".join(filter(None, ["spBv1.0/plant", kind, "edge", device]))
    now = int((time.time() + AHEAD) * 1000)
    return topic, field(1, now) + b"".join(metrics) + field(3, sequence)


def births(number):
    members = metric("flow", datatype=INT16, value=2**16 - 4)
    return (
        message("NBIRTH", 0, metric("bdSeq", datatype=UINT64, value=number)),
        message(
            "DBIRTH",
            1,
            metric("Motor/Speed", 1, DOUBLE, 2450.0, at=1.6e9),
            metric("Temperature", 2, INT32, 20),
            metric("Flow", 3, DOUBLE, 55.0),
            device="pump-1",
        ),
        message("DBIRTH", 2, metric("Unit", more=field(18, members)), device="pump-2"),
    )


def death(number):
    return message("NDEATH", None, metric("bdSeq", datatype=UINT64, value=number))


@pytest.mark.parametrize(
    ("datatype", "wire", "value"),
    [
        (INT8, 2**8 - 5, -5),
        (INT8, 2**32 - 5, -5),
        (INT32, 2**32 - 5, -5),
        (INT64, 2**64 - 5, -5),
        (UINT32, 2**32 - 5, 2**32 - 5),
    ],
)
def test_integers_get_their_sign_from_the_data_type(datatype, wire, value):
    [decoded] = sparkplug_payloads.decode(metric("x", None, datatype, wire)).metrics
    assert sparkplug_payloads.value_of(decoded, datatype) == value


def test_values_are_repeated_from_birth_to_death(broker, recorder, tmp_path):
    def grows(sensor, asset):
        count = len(recorder.values(sensor, asset))
        wait_for(lambda: len(recorder.values(sensor, asset)) >= count + 3)

    with Connector(broker.url, recorder, tmp_path, "--sparkplug") as tool:
        tool.says("Subscribed")
        stale = field(9, field(1, b"Quality") + field(2, field(1, INT32) + field(3, 500)))
        changes = [
            metric(alias=2, value=2**32 - 12),
            metric(alias=2, value=99, at=1.7e9, more=field(5, True)),  # is_historical
            metric(alias=3, value=1.0, more=stale),
        ]
        broker.publish(*births(4), message("DDATA", 3, *changes, device="pump-1"), death(3))
        grows("speed", "pump-1")
        wait_for(lambda: recorder.values("temperature").count(-12) > 1)
        assert set(recorder.values("speed")) - {"unchanged"} == {2450}
        assert time.time() + AHEAD - 60 < min(recorder.times("speed"))
        assert max(recorder.times("speed")) < time.time() + AHEAD
        assert recorder.values("temperature").count(99) == 1
        assert recorder.times("temperature")[recorder.values("temperature").index(99)] == 1.7e9
        assert [x.get("quality") for x in recorder.about("flow")][-2:] == [None, "BadStale"]
        assert set(recorder.values("flow", "pump-2")) - {"unchanged"} == {-4}

        null = metric(alias=2, more=field(7, True))
        ending = message("DDATA", 4, null, device="pump-1"), message("DDEATH", 5, device="pump-1")
        broker.publish(*ending)
        wait_for(lambda: None in recorder.values("temperature"))
        grows("flow", "pump-2")
        count = len(recorder.values("speed"))
        grows("flow", "pump-2")
        assert len(recorder.values("speed")) == count

        other = "spBv1.0/plant/NBIRTH/pump-9", metric("speed", None, DOUBLE, 1.0)
        broker.publish(death(4), other)
        grows("speed", "pump-9")
        count = len(recorder.values("flow", "pump-2"))
        grows("speed", "pump-9")
        assert len(recorder.values("flow", "pump-2")) == count
        assert "gaps" not in tool.log


def test_a_rebirth_is_requested_only_when_something_was_missed(broker, recorder, tmp_path):
    def requests():
        heard.extend(edge.receive(0.05))
        return len(heard)

    def flow(sequence, value):
        return message("DDATA", sequence, metric(alias=3, value=value), device="pump-1")

    options, heard = ("--metric", "plant/+/{asset}/{sensor}", "--heartbeat", 0), []
    with (
        Broker(read_address(broker.url)) as edge,
        Connector(broker.url, recorder, tmp_path, *options) as tool,
    ):
        edge.subscribe(["spBv1.0/plant/NCMD/edge"], qos=0)
        tool.says("Subscribed")
        broker.publish(flow(9, 1.0), qos=0)
        wait_for(requests)
        [rebirth] = sparkplug_payloads.decode(heard[0].payload).metrics
        assert (rebirth.name, rebirth.datatype) == (b"Node Control/Rebirth", BOOLEAN)
        assert rebirth.boolean_value
        broker.publish(*births(0), flow(3, 2.0), qos=0)
        wait_for(lambda: recorder.values("flow") == [55, 2])
        assert requests() == 1
        tool.says("their birth was not seen")

        tool.restart(signal.SIGKILL)
        wait_for(lambda: requests() == 2)
        broker.publish(flow(4, 3.0), flow(7, 4.0), qos=0)  # the aliases are remembered
        wait_for(lambda: recorder.values("flow") == [55, 2, 3, 4])
        tool.says("plant/edge skipped sequence numbers")


def test_a_retained_message_is_left_out_and_counted(broker, recorder, tmp_path):
    broker.publish(births(0)[1], retain=True)
    with Connector(broker.url, recorder, tmp_path, "--sparkplug") as tool:
        tool.says("because they are retained, and may be of any age. The first: plant/edge/pump-1")
        broker.publish(message("DDATA", 2, metric(alias=3, value=2.0), device="pump-1"))
        wait_for(lambda: recorder.values("flow"))
        assert recorder.values("flow")[0] == 2
