"""`latentwatch inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from latentwatch_cli.options import DateOrder, TimeZone


def inspect(
    path: Annotated[Path, Argument(help="A .onnx model, or a data file.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    date_order: DateOrder = None,
    time_zone: TimeZone = None,
) -> None:
    """Describe a model, or show how a data file is read."""
    if path.suffix.lower() == ".onnx":
        _inspect_model(path, as_json)
    else:
        _inspect_data(path, as_json, date_order, time_zone)


def _inspect_model(path: Path, as_json: bool) -> None:
    import msgspec

    from latentwatch.model.model import Model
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
    terminal.out.print("Sensors: " + ", ".join(map(terminal.printable, manifest.sensors)))
    terminal.out.print(f"Time zone: {terminal.printable(manifest.time_zone or 'UTC')}")
    terminal.show_model(manifest)


def _inspect_data(path: Path, as_json: bool, date_order: DateOrder, time_zone: TimeZone) -> None:
    from latentwatch.tables.reader import Reader
    from latentwatch.tables.roles import profile_table
    from latentwatch_cli import terminal

    table = (reader := Reader(date_order=date_order, time_zone=time_zone)).read([path])
    found, notices = profile_table(table, time_column=reader.long_time), reader.notices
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
            **notices.layout,
            "passed_over": notices.passed_over,
            "unread_cells": notices.unread_cells,
        }
        print(json.dumps(reading, indent=2))
        return
    during = (
        f", from {terminal.printable(span[0])} to {terminal.printable(span[1])}" if span else ""
    )
    terminal.out.print(f"{found.rows:,} rows of {len(found.sensors)} sensors{during}.")
    if notices.layout:
        layout = (f"{key.replace('_', ' ')}: {x!r}" for key, x in notices.layout.items())
        terminal.out.print(", ".join(layout))
    rows = []
    for name, sensor in found.sensors.items():
        figures = f"{sensor.count:,}", f"{sensor.missing:,}", f"{sensor.min:g}", f"{sensor.max:g}"
        rows.append([name, *figures, "constant" * (sensor.distinct == 1)])
    terminal.show_table(["Sensor", "Readings", "Missing", "Min", "Max", ""], rows, left=[0, 5])
    if found.skipped:
        terminal.show_table(["Not a sensor", "Why"], list(found.skipped.items()), left=[0, 1])
