"""The commands that make a table to train on."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from latentwatch.errors import LatentwatchError
from latentwatch_cli.commands.connect import Password, Trust, Username
from latentwatch_cli.commands.remote import check_pace
from latentwatch_cli.options import Data, DateOrder, Output, check_overwrite, needs_extra

if TYPE_CHECKING:
    import polars as pl

    from latentwatch.connectors.address import Address
    from latentwatch.simulator import Fault


def sessions(
    data: Data,
    output: Output,
    asset_column: Annotated[str, Option(help="The asset of each session.")] = "asset",
    start_column: Annotated[str, Option(help="ISO 8601 or Unix time.")] = "start",
    end_column: Annotated[str, Option(help="ISO 8601 or Unix time.")] = "end",
    keep: Annotated[
        list[str] | None, Option(help="A category to carry, such as the client. May be repeated.")
    ] = None,
    time_zone: Annotated[
        str | None, Option(help="The time zone of the days. Default: as written, or else UTC.")
    ] = None,
    date_order: DateOrder = None,
) -> None:
    """Reduce a log of sessions to four features for each asset and day."""
    from latentwatch.columns import Columns
    from latentwatch.sessions import daily_features
    from latentwatch.tables.reader import Reader
    from latentwatch.tables.writer import check_output, write_file

    check_output(output)
    check_overwrite(output, *data)
    known = Columns(sensors=(), asset_column=asset_column, tag_columns=tuple(keep or ()))
    days = daily_features(
        Reader(known, date_order, (start_column, end_column)).read(data),
        asset_column=asset_column,
        start_column=start_column,
        end_column=end_column,
        keep=keep or (),
        time_zone=time_zone,
    )
    write_file(days, output)
    print(f"Wrote {len(days):,} days of {days['asset'].n_unique():,} assets to {output}")


def simulate(
    output: Annotated[
        Path | None, Option("--output", "-o", help="The .csv or .parquet file to write.")
    ] = None,
    seconds: Annotated[int, Option(min=10, help="One record a second from each pump.")] = 3000,
    pumps: Annotated[int, Option(min=1, help="How many.")] = 4,
    faults: Annotated[
        bool, Option("--faults", help="Add a worn bearing, a drifting sensor, a blocked fan.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same data.")] = 0,
    mqtt: Annotated[
        str | None,
        Option(metavar="URL", help="Publish to plant/ASSET/SENSOR on this broker, as time passes."),
    ] = None,
    pace: Annotated[float, Option(help="With --mqtt: this many times as fast as real time.")] = 1,
    username: Username = None,
    password: Password = None,
    trust: Trust = None,
) -> None:
    """Write or publish data from a simulated station of pumps, to try things on."""
    from latentwatch import simulator
    from latentwatch.connectors.address import Certificates, read_address
    from latentwatch.tables.writer import write_file

    planted = simulator.example_faults(seconds) if faults else []
    start, address = simulator.START, None
    if mqtt:
        address = read_address(mqtt, username, password, Certificates(trust))
        check_pace(pace)
        # A fast run begins in the past, so that its times never lie in the future.
        ahead = timedelta(seconds=max(seconds - seconds / pace, 0))
        start = (datetime.now(UTC) - ahead).replace(microsecond=0)
    elif not output:
        raise LatentwatchError("give -o FILE to write the data, or --mqtt URL to publish it")
    table = simulator.simulate(seconds, pumps=pumps, faults=planted, seed=seed, start=start)
    if output:
        write_file(table, output)
        print(f"Wrote {len(table):,} simulated records to {output}")
    if address:
        _publish(
            table, address, pace, [fault for fault in planted if fault.asset in table["asset"]]
        )


def _publish(table: "pl.DataFrame", address: "Address", pace: float, faults: list["Fault"]) -> None:
    from latentwatch.client.pacing import paced

    with needs_extra("connect"):
        from latentwatch.connectors.mqtt.broker import Broker
        from latentwatch.connectors.mqtt.publisher import TOPIC, publish_rows
    if address.scheme == "opc.tcp":
        raise LatentwatchError("--mqtt takes a broker, such as mqtt://127.0.0.1:1883")
    seconds = table["time"].dt.epoch("s").to_numpy().astype(float)
    table = table.with_columns(table["time"].dt.to_string("%FT%TZ"))
    with Broker(address) as broker:
        print(f"Publishing simulated readings to {TOPIC} at {address}.", flush=True)
        for fault in faults:
            print(
                f"After {fault.start / pace:,.0f} s, {fault.asset} has a {fault.kind}.", flush=True
            )
        for rows in paced(seconds, pace, sleep=broker.receive):
            publish_rows(broker, table[rows].iter_rows(named=True))
    print(f"Published {len(table):,} simulated records.")
