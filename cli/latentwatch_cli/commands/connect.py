"""The command that reads a plant's broker or server."""

import csv
import gc
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from latentwatch.errors import LatentwatchError
from latentwatch_cli.connection import ADMIN, API, with_client
from latentwatch_cli.options import needs_extra, setting

if TYPE_CHECKING:
    from latentwatch.client.client import Client
    from latentwatch.connectors.address import Address
    from latentwatch.connectors.mqtt.source import Selection

Username = Annotated[str | None, setting("SOURCE_USERNAME", "For the broker or server.")]
Password = Annotated[
    str | None, setting("SOURCE_PASSWORD", "Safer in the environment than on the command line.")
]
Trust = Annotated[
    Path | None, Option(help="The certificate of the broker or server, or of its authority.")
]


@with_client(API + ADMIN)
def connect(
    client: "Client",
    source: Annotated[
        str, Argument(help="mqtt://HOST:1883, mqtts://HOST:8883 or opc.tcp://HOST:4840.")
    ],
    topic: Annotated[
        list[str] | None,
        Option(help="Such as plant/{asset}/{sensor}, or plant/{asset} for JSON. May be repeated."),
    ] = None,
    sparkplug: Annotated[bool, Option("--sparkplug", help="Read Sparkplug B.")] = False,
    metric: Annotated[
        list[str] | None,
        Option(help="For Sparkplug: a pattern for GROUP/NODE/DEVICE/METRIC. May be repeated."),
    ] = None,
    rebirth: Annotated[
        bool, Option(help="Ask a Sparkplug node for its birth, when that was missed.")
    ] = True,
    nodes: Annotated[
        Path | None, Option(help="For OPC UA: a CSV file with the columns node, asset, sensor.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SENSOR", help="Read the source's name as this sensor. May be repeated."
        ),
    ] = None,
    list_only: Annotated[
        bool, Option("--list", help="List the topics or nodes, and send nothing.")
    ] = False,
    listen: Annotated[float, Option(min=0, help="Seconds for which --list hears a broker.")] = 5,
    username: Username = None,
    password: Password = None,
    trust: Trust = None,
    certificate: Annotated[Path | None, Option(help="The connector's own certificate.")] = None,
    key: Annotated[Path | None, Option(help="Its private key.")] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Encrypt, but do not verify the source's certificate.")
    ] = False,
    client_id: Annotated[str | None, Option(help="For MQTT. Default: one for each spool.")] = None,
    heartbeat: Annotated[
        float | None,
        Option(help="Repeat unchanged values this often (s); 0 for never. Default: the period."),
    ] = None,
    spool_mb: Annotated[
        float, setting("SPOOL_MB", "Megabytes of readings that may wait on disk.")
    ] = 1000,
    name: Annotated[
        str | None, Option(help="Names the spool. Default: a hash of the source and the service.")
    ] = None,
) -> None:
    """Read an MQTT broker or an OPC UA server, and send its readings to a service."""
    from latentwatch.connectors.address import Certificates, read_address
    from latentwatch.connectors.connector import Connector, Settings, default_name

    address = read_address(
        source, username, password, Certificates(trust, certificate, key, insecure)
    )
    folder = client.data_folder / "connectors"
    _check_numbers(heartbeat, spool_mb)
    settings = Settings(int(spool_mb * 1e6), heartbeat, _renames(rename or []))
    if name is not None and not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise LatentwatchError("--name names a folder; use letters, digits, dots and dashes")

    def connector_for(*identity: object) -> Connector:
        own = name or default_name(str(address), client.target, *identity)
        return Connector(client, folder / own, settings, _show)

    if address.scheme == "opc.tcp":
        with needs_extra("connect"):
            from latentwatch.connectors.opcua.nodes import read_nodes
            from latentwatch.connectors.opcua.source import OpcUaSource
        if topic or sparkplug or metric:
            raise LatentwatchError("--topic and --sparkplug are for MQTT; for OPC UA give --nodes")
        if list_only:
            return _list_nodes(address, folder)
        if not nodes:
            raise LatentwatchError("give --nodes nodes.csv; --list writes such a file")
        tags = read_nodes(nodes)
        connector = connector_for(str(nodes.resolve()))
        read = OpcUaSource(connector, address, tags, folder).read
    else:
        with needs_extra("connect"):
            from latentwatch.connectors.mqtt.source import MqttSource, Selection
        if nodes:
            raise LatentwatchError("--nodes is for OPC UA; for MQTT give --topic or --sparkplug")
        selection = Selection(topic or [], sparkplug or bool(metric), metric or [])
        if list_only:
            return _list_topics(address, selection, listen)
        if not selection.filters():
            raise LatentwatchError(
                'give --topic "plant/{asset}/{sensor}" or --sparkplug; --list shows the topics'
            )
        connector = connector_for(sorted(selection.topics), selection.filters(), metric, client_id)
        read = MqttSource(connector, address, selection, client_id, rebirth).read
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: connector.stop.set())
    gc.freeze()  # objects from start-up never become garbage, so collections can skip them
    gc.set_threshold(20_000)  # a delivery is thousands of short-lived objects
    return connector.run(read)


def _check_numbers(heartbeat: float | None, spool_mb: float) -> None:
    if heartbeat and not 0.001 <= heartbeat <= 1e9:
        raise LatentwatchError("--heartbeat takes seconds, such as 10, or 0 for none")
    if not 0 < spool_mb <= 1e9:
        raise LatentwatchError("--spool-mb takes megabytes above 0, such as 1000")


def _renames(texts: list[str]) -> dict[str, str]:
    pairs = [text.rpartition("=")[::2] for text in texts]
    if not all(old and new for old, new in pairs):
        raise LatentwatchError("write --rename as NAME=SENSOR, such as FT101.PV=flow")
    return dict(pairs)


def _show(line: str) -> None:
    from latentwatch_cli.terminal import printable

    print(printable(line), flush=True)


def _list_topics(address: "Address", selection: "Selection", seconds: float) -> None:
    from latentwatch.connectors.mqtt.listing import list_topics

    print(f"Listening to {address} for {seconds:g} s.", file=sys.stderr)
    topics = list_topics(address, selection, seconds)
    width = min(max(map(len, topics), default=0), 60)
    for topic, heard in topics.items():
        count = "retained" if heard.is_retained else f"{heard.messages:,} x"
        _show(f"{topic:{width}}  {count:>8}  {heard.sample}")
    if not topics:
        print("Nothing was published. Try a longer --listen, or a --topic.", file=sys.stderr)


def _list_nodes(address: "Address", folder: Path) -> None:
    import polars as pl

    from latentwatch.connectors.opcua.listing import Variable, list_nodes
    from latentwatch.tables.writer import escape_formulas
    from latentwatch_cli.terminal import printable

    def write(cells: Sequence[str]) -> None:
        writer.writerow(map(printable, escape_formulas(pl.Series(list(cells)))))

    writer = csv.writer(sys.stdout, lineterminator="\n")
    write(Variable._fields)
    list_nodes(address, folder, write)
