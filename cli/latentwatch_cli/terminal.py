"""Terminal output. Users' text is never interpreted as markup or control codes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from latentwatch.errors import listing
from latentwatch.model.manifest import Manifest, SweepPoint

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage(), style="yellow")


def printable(value: object) -> str:
    """With no control codes, and nothing that the output's encoding lacks."""
    text = "".join(x if x.isprintable() else repr(x)[1:-1] for x in str(value))
    return text.encode(out.encoding, "backslashreplace").decode(out.encoding)


@contextmanager
def progress(quiet: bool = False) -> Iterator[Callable[[str, float], None]]:
    """Show progress: a bar per stage in a terminal, otherwise a line. Warnings print above."""
    logging.getLogger("latentwatch").addHandler(_WarningHandler())
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bars:
        tasks: dict[str, TaskID] = {}

        def advance(stage: str, done: float) -> None:
            if stage not in tasks:
                if not (err.is_terminal or quiet):
                    err.print(stage)
                for earlier in tasks.values():
                    bars.update(earlier, completed=1)
                tasks[stage] = bars.add_task(stage, total=1)
            bars.update(tasks[stage], completed=done)

        yield advance


def show_table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], left: Sequence[int] = ()
) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="left" if place in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    out.print(table, soft_wrap=False)


def show_model(manifest: Manifest, pca: Sequence[SweepPoint] = ()) -> None:
    best = max(manifest.sweep, key=lambda point: (point.auc, point.one_column_auc))
    pca_auc = {point.bottleneck: point.auc for point in pca}
    columns: dict[str, list[float | None]] = {
        "AUC": [point.auc for point in manifest.sweep],
        "AUC, one column": [point.one_column_auc for point in manifest.sweep],
        "AUC, labelled": [point.labelled_auc for point in manifest.sweep],
        "PCA's AUC": [pca_auc.get(point.bottleneck) for point in manifest.sweep],
    }
    columns = {name: values for name, values in columns.items() if any(values)}
    rows = []
    for point, *values in zip(manifest.sweep, *columns.values(), strict=True):
        marks = {"chosen": point.bottleneck == manifest.bottleneck, "highest": point is best}
        cells = ["" if value is None else f"{value:.4f}" for value in values]
        rows.append([point.bottleneck, *cells, ", ".join(mark for mark in marks if marks[mark])])
    show_table(["Bottleneck", *columns, ""], rows, left=[len(columns) + 1])
    out.print(
        f"{len(manifest.sensors)} sensors, bottleneck {manifest.bottleneck}, threshold "
        f"{manifest.threshold:.4g} for a false-alarm rate of {manifest.false_alarm_rate:g}."
    )


def show_missing_and_rejected(
    rejected: int, reasons: Mapping[int, str], missing: Counter[str]
) -> None:
    if missing:
        names = listing([name for name, _ in missing.most_common()])
        err.print(f"Estimated {missing.total():,} missing readings of {names}.", style="yellow")
    if rejected:
        first = min(reasons)
        message = f"{rejected:,} rejected. The first is data row {first + 1:,}: {reasons[first]}."
        err.print(message, style="yellow")


def event_line(event: Mapping[str, Any]) -> str:
    def number(value: float | None) -> str:
        return "broken" if value is None else f"{value:.5g}"

    top = event["top_sensors"]
    blamed = [top[0], *(sensor for sensor in top[1:3] if sensor["share"] >= 0.2)]
    causes = ", ".join(
        f"{printable(s['name'])} {number(s['value'])} (expected {number(s['expected'])})"
        for s in blamed
    )
    who = [printable(event[key]) for key in ("time", "asset", "id") if event[key] is not None]
    return "  ".join([*who, f"score {event['score']:.3g} > {event['threshold']:.3g}", causes])


def incident_line(entry: Mapping[str, Any]) -> str:
    top_sensor = next((sensor["name"] for sensor in entry["top_sensors"]), None)
    about = ", ".join(entry["sensors"]) or top_sensor
    parts = [entry["time"], entry["asset"], f"{entry['kind']} {entry['state']}", about]
    if entry["state"] == "closed":
        parts.append(f"after {entry['duration_seconds']:,.0f} s")
    if entry["peak"]:
        parts.append(f"peak {entry['peak']:.3g}")
    return "  ".join(printable(part) for part in parts if part is not None)
