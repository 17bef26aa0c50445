"""Readings a second from a broker or an OPC UA server, through the connector, into the service.

python -m benchmarks.connectors [--readings N]

The source first queues the readings while the connector is stopped, so the publisher's own speed
does not count. The time runs from the connector's subscription until the service has accepted all.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from latentwatch import simulator
from latentwatch.connectors.mqtt.sparkplug_schema import Payload
from tests.connectors.plant import SENSORS, Connector, Mosquitto, OpcUaServer
from tests.rig import RedisServer, Service

PUMPS = 50


def by_tag(rows):
    for row in rows:
        for name in SENSORS:
            yield f"plant/{row['asset']}/{name}", {"value": row[name], "time": row["time"]}


def by_asset(rows):
    return ((f"plant/{row['asset']}", json.dumps(row)) for row in rows)


def as_sparkplug(rows):
    for number, row in enumerate(rows):
        payload = Payload(timestamp=row["time"], seq=number % 256)
        for name in SENSORS:
            payload.metrics.add(name=name.encode(), double_value=row[name])
        yield f"spBv1.0/plant/DDATA/edge/{row['asset']}", payload.SerializeToString()


@contextmanager
def mqtt(folder, rows, encode, *options):
    with Mosquitto(folder, "max_queued_messages 0") as broker:
        yield broker.url, options, lambda: broker.publish(*encode(rows))


@contextmanager
def opcua(folder, rows):
    lines = {f"ns=2;s={x['asset']}.{name},{x['asset']},{name}" for x in rows for name in SENSORS}
    (folder / "nodes.csv").write_text("\n".join(["node,asset,sensor", *lines]))
    changes = [  # a node reports only a change, so each value is made unlike the one before
        (f"{row['asset']}.{name}", row[name] + 1e-9 * number, row["time"] / 1000)
        for number, row in enumerate(rows)
        for name in SENSORS
    ]
    with OpcUaServer("--pumps", PUMPS) as server:
        yield server.url, ("--nodes", folder / "nodes.csv"), lambda: server.write(*changes)


def processor_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(folder, source, records):
    """The seconds that pass, and those that the connector's process uses."""
    with (
        source as (url, options, publish),
        RedisServer('save ""') as redis,
        Service(redis) as service,
        Connector(url, service, folder, "--heartbeat", 0, *options) as connector,
    ):
        connector.says("Subscribed").stop()
        publish()
        connector.start()
        connector.says("Subscribed")
        began, used = time.monotonic(), processor_seconds(connector.process.pid)
        while service.metric("records_accepted_total") < records:
            connector.says("Subscribed")  # fails if the connector has ended
            time.sleep(0.1)
        result = time.monotonic() - began, processor_seconds(connector.process.pid) - used
        connector.stop()
        assert service.metric("records_accepted_total") == records, connector.log
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readings", type=int, default=60_000)
    table = simulator.simulate(parser.parse_args().readings // len(SENSORS) // PUMPS, pumps=PUMPS)
    rows = table.with_columns(table["time"].dt.epoch("ms")).to_dicts()
    readings = len(rows) * len(SENSORS)
    cases = {
        "MQTT, a topic a tag": (readings, mqtt, by_tag, "--topic", "plant/{asset}/{sensor}"),
        "MQTT, JSON": (len(rows), mqtt, by_asset, "--topic", "plant/{asset}"),
        "MQTT, Sparkplug B": (readings, mqtt, as_sparkplug, "--sparkplug"),
        "OPC UA": (readings, opcua),
    }
    print("| Source | Readings a second | For each second of the connector's CPU |\n|---|---|---|")
    for name, (records, source, *details) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, used = measure(Path(folder), source(Path(folder), rows, *details), records)
        print(f"| {name} | {readings / seconds:,.0f} | {readings / used:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
