"""The commands that work on files and need no torch."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from latentwatch_cli.options import Data, DateOrder, Device, keep_input, rule_values, train_extra

Output = Annotated[Path, Option("--output", "-o", help="The .csv or .parquet file to write.")]


def score(
    model: Annotated[Path, Argument(help="A model that `train` wrote.")],
    data: Data,
    output: Output,
    threshold: Annotated[float | None, Option(help="Default: the model's own.")] = None,
    incidents: Annotated[
        Path | None, Option(help="Backtest the incident rules, into this .csv or .parquet file.")
    ] = None,
    rule: Annotated[
        list[str] | None, Option(metavar="RULE=VALUE", help="For --incidents, such as on_delay=5.")
    ] = None,
    report: Annotated[
        bool, Option("--report", help="Also write an analysis, as OUTPUT-report.html.")
    ] = False,
    tag_column: Annotated[
        list[str] | None, Option(help="A further category to carry and analyse. May be repeated.")
    ] = None,
    date_order: DateOrder = None,
    device: Device = "auto",
) -> None:
    """Score a file: one row out for each row in, in the same order."""
    from latentwatch.incidents.entries import read_rules
    from latentwatch.model import Model, check_threshold
    from latentwatch.offline import Watcher, score_files
    from latentwatch.reading import Reader
    from latentwatch.writing import check_output, write_file
    from latentwatch_cli import terminal

    keep_input(output, model, *data)
    loaded = Model.load(model, device)
    threshold = loaded.threshold if threshold is None else check_threshold(threshold)
    reader, written = Reader(loaded.manifest, date_order), [output]
    with terminal.progress(quiet=True) as advance:
        watchers: list[Watcher] = [lambda *_: advance("Scoring", reader.done)]
        if report:
            with train_extra():
                from latentwatch_training.report.digest import Digest
                from latentwatch_training.report.scored import write_score_report
            watchers.append((digest := Digest()).add)
        if incidents:
            from latentwatch.incidents.backtest import Backtest

            check_output(incidents)
            keep_input(incidents, model, output, *data)
            watchers.append(
                (backtest := Backtest(loaded, threshold, read_rules(rule_values(rule)))).add
            )
        summary = score_files(loaded, reader, data, output, threshold, tag_column or [], watchers)
    reader.tally.log()
    terminal.show_gaps(summary.rejected, summary.first_rejected, summary.missing)
    if incidents:
        table, sentence = backtest.finish()
        write_file(table, incidents)
        written.append(incidents)
        terminal.out.print(sentence)
    if report:
        written.append(output.with_name(f"{output.stem}-report.html"))
        write_score_report(written[-1], loaded, threshold, summary, digest)
    terminal.out.print(
        f"Scored {summary.rows - summary.rejected:,} rows on {loaded.runtime.device}; "
        f"{summary.flagged:,} are above the threshold of {threshold:.4g}. "
        f"Wrote {' and '.join(map(str, written))}"
    )


def inspect(
    path: Annotated[Path, Argument(help="A .onnx model, or a data file.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    date_order: DateOrder = None,
) -> None:
    """Describe a model, or show how a data file is read."""
    if path.suffix.lower() == ".onnx":
        _inspect_model(path, as_json)
    else:
        _inspect_data(path, as_json, date_order)


def _inspect_model(path: Path, as_json: bool) -> None:
    import msgspec

    from latentwatch.model import Model
    from latentwatch_cli import terminal

    model = Model.load(path, "cpu")
    manifest = model.manifest
    if as_json:
        described = msgspec.to_builtins(manifest)
        del described["whitening"]
        print(json.dumps({"model": model.id, **described}, indent=2))
        return
    terminal.out.print(
        f"Model {model.id}: a {manifest.network} network, trained on "
        f"{manifest.calibration_rows:,} rows and validated on {manifest.validation_rows:,}."
    )
    terminal.out.print("Sensors: " + ", ".join(map(terminal.plain, manifest.sensors)))
    terminal.show_model(manifest)


def _inspect_data(path: Path, as_json: bool, date_order: DateOrder) -> None:
    from latentwatch.reading import Reader
    from latentwatch.survey import survey
    from latentwatch_cli import terminal

    table = (reader := Reader(date_order=date_order)).read([path])
    found, tally = survey(table), reader.tally
    time = found.columns.time_column
    span = [str(table[time].min()), str(table[time].max())] if time else None
    if as_json:
        reading = {
            "rows": found.rows,
            "time_column": time,
            "time_span": span,
            "asset_column": found.columns.asset_column,
            "sensors": {name: asdict(sensor) for name, sensor in found.sensors.items()},
            "skipped": found.skipped,
            **tally.layout,
            "passed_over": tally.passed_over,
            "unread_cells": tally.unread_cells,
        }
        print(json.dumps(reading, indent=2))
        return
    during = f", from {terminal.plain(span[0])} to {terminal.plain(span[1])}" if span else ""
    terminal.out.print(f"{found.rows:,} rows of {len(found.sensors)} sensors{during}.")
    if tally.layout:
        terminal.out.print(
            ", ".join(f"{key.replace('_', ' ')}: {x!r}" for key, x in tally.layout.items())
        )
    rows = [
        [
            name,
            f"{s.count:,}",
            f"{s.missing:,}",
            f"{s.min:g}",
            f"{s.max:g}",
            "constant" * (s.distinct == 1),
        ]
        for name, s in found.sensors.items()
    ]
    terminal.show_table(["Sensor", "Readings", "Missing", "Min", "Max", ""], rows, left=[0, 5])
    if found.skipped:
        terminal.show_table(["Not a sensor", "Why"], list(found.skipped.items()), left=[0, 1])


def sessions(
    data: Data,
    output: Output,
    asset_column: Annotated[str, Option(help="Says whose session it is.")] = "asset",
    start_column: Annotated[str, Option(help="ISO 8601 or Unix time.")] = "start",
    end_column: Annotated[str, Option(help="ISO 8601 or Unix time.")] = "end",
    keep: Annotated[
        list[str] | None, Option(help="A category to carry, such as the client. May be repeated.")
    ] = None,
    time_zone: Annotated[
        str | None, Option(help="Whose midnight ends a day. Default: as written, or else UTC.")
    ] = None,
    date_order: DateOrder = None,
) -> None:
    """Reduce a log of sessions to four features for each asset and day."""
    from latentwatch.manifest import Columns
    from latentwatch.reading import Reader
    from latentwatch.sessions import daily_features
    from latentwatch.writing import check_output, write_file

    check_output(output)
    keep_input(output, *data)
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
    from latentwatch.writing import write_file

    planted = simulator.example_faults(seconds) if faults else []
    table = simulator.simulate(seconds, pumps=pumps, faults=planted, seed=seed)
    write_file(table, output)
    print(f"Wrote {len(table):,} simulated records to {output}")
