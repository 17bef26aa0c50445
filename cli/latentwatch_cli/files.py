"""The commands that work on files and need no torch."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from latentwatch_cli.options import Data, Device, keep_input, train_extra

Output = Annotated[Path, Option("--output", "-o", help="The .csv or .parquet file to write.")]


def score(
    model: Annotated[Path, Argument(help="A model that `train` wrote.")],
    data: Data,
    output: Output,
    threshold: Annotated[float | None, Option(help="Default: the model's own.")] = None,
    report: Annotated[
        bool, Option("--report", help="Also write an analysis, as OUTPUT-report.html.")
    ] = False,
    tag_column: Annotated[
        list[str] | None, Option(help="A further category to carry and analyse. May be repeated.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Score a file: one row out for each row in, in the same order."""
    from latentwatch.files import check_output, read_files, write_file
    from latentwatch.model import Model
    from latentwatch.tables import meta_columns, require_columns
    from latentwatch_cli import terminal

    check_output(output)
    keep_input(output, model, *data)
    if report:
        with train_extra():
            from latentwatch_training.report.scored import write_score_report
    loaded = Model.load(model, device)
    table = read_files(data)
    require_columns(table, tag_column or [])
    meta = meta_columns(table, loaded.manifest) | {tag: table[tag] for tag in tag_column or []}
    scores = loaded.score(table, threshold)
    results = scores.to_polars()
    carried = {column.name: column for column in meta.values() if column.name not in results}
    write_file(results.select(*carried.values(), *results.columns), output)
    terminal.show_gaps(scores.rejected, scores.missing)
    written = str(output)
    if report:
        page = output.with_name(f"{output.stem}-report.html")
        groups = {column.name: column for key, column in meta.items() if key not in ("time", "id")}
        write_score_report(page, scores, meta.get("time"), groups)
        written += f" and {page}"
    terminal.out.print(
        f"Scored {len(scores) - len(scores.rejected):,} rows on {loaded.runtime.device}; "
        f"{scores.is_anomaly.sum():,} are above the threshold of {scores.threshold:.4g}. "
        f"Wrote {written}"
    )


def inspect(
    path: Annotated[Path, Argument(help="A .onnx model, or a data file.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Describe a model, or show how a data file is read."""
    (_inspect_model if path.suffix.lower() == ".onnx" else _inspect_data)(path, as_json)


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


def _inspect_data(path: Path, as_json: bool) -> None:
    from latentwatch.files import read_files
    from latentwatch.survey import survey
    from latentwatch_cli import terminal

    found = survey(read_files([path]))
    if as_json:
        reading = {
            "rows": found.rows,
            "time_column": found.columns.time_column,
            "asset_column": found.columns.asset_column,
            "sensors": {name: asdict(sensor) for name, sensor in found.sensors.items()},
            "skipped": found.skipped,
        }
        print(json.dumps(reading, indent=2))
        return
    terminal.out.print(f"{found.rows:,} rows, {len(found.sensors)} sensors.")
    rows = [[name, f"{s.count:,}", f"{s.min:g}", f"{s.max:g}"] for name, s in found.sensors.items()]
    terminal.show_table(["Sensor", "Readings", "Min", "Max"], rows, left=[0])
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
) -> None:
    """Reduce a log of sessions to four features for each asset and day."""
    from latentwatch.files import check_output, write_file
    from latentwatch.sessions import daily_features

    check_output(output)
    keep_input(output, *data)
    days = daily_features(
        data,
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
    from latentwatch.files import write_file

    planted = simulator.example_faults(seconds) if faults else []
    table = simulator.simulate(seconds, pumps=pumps, faults=planted, seed=seed)
    write_file(table, output)
    print(f"Wrote {len(table):,} simulated records to {output}")
