"""The commands that make a table to train on."""

from typing import Annotated

from typer import Option

from latentwatch_cli.options import Data, DateOrder, Output, check_overwrite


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
    output: Output,
    seconds: Annotated[int, Option(min=10, help="One record a second from each pump.")] = 3000,
    pumps: Annotated[int, Option(min=1, help="How many.")] = 4,
    faults: Annotated[
        bool, Option("--faults", help="Add a worn bearing, a drifting sensor, a blocked fan.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same data.")] = 0,
) -> None:
    """Write data from a simulated station of pumps, to try things on."""
    from latentwatch import simulator
    from latentwatch.tables.writer import write_file

    planted = simulator.example_faults(seconds) if faults else []
    table = simulator.simulate(seconds, pumps=pumps, faults=planted, seed=seed)
    write_file(table, output)
    print(f"Wrote {len(table):,} simulated records to {output}")
