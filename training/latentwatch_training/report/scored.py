"""The report on a scored file. Every figure summarises, so its size does not grow with the rows."""

from pathlib import Path

import numpy as np
import polars as pl

from latentwatch.batch import Floats
from latentwatch.formats.series import as_times
from latentwatch.model.model import Model
from latentwatch.offline import Summary
from latentwatch_training.report import histogram, page
from latentwatch_training.report.group_ranking import rank_groups
from latentwatch_training.report.page import BLUE, GREEN, INK, ORANGE, Figure, figure, line, markers
from latentwatch_training.report.sampling import ReportSample

SPANS = 600  # along the time axis
POINTS = 3000  # of each kind in the scatter
SENSORS = 60  # that get a histogram


def write_score_report(
    path: Path, model: Model, threshold: float, summary: Summary, sample: ReportSample
) -> None:
    results, figures, sensors = sample.results(), {}, []
    all_rows, flagged = sample.all_rows.rows, sample.flagged.rows
    if len(results):
        moves = np.fmax.reduce(all_rows) > np.fmin.reduce(all_rows)
        blamed = np.array([sample.blamed[index] for index in range(len(moves))])
        sensors = np.lexsort((~moves, -blamed))[:SENSORS].tolist()
        figures["time"] = _over_time(results, sample.columns.get("meta time", ""), threshold)
        scores, normal = results["score"].to_numpy(), sample.normal.rows
        figures["histogram"] = histogram.score_histogram({"all rows": scores}, threshold)
        figures["scatter"] = _scatter(model, normal[:POINTS], flagged[:POINTS], *sensors[:2])
        for rank, index in enumerate(sensors):
            figures[f"sensor-{rank}"] = _distribution(all_rows[:, index], flagged[:, index])
    flags = results["flag"].to_numpy()
    categories = {name: key for key, name in sample.columns.items() if key != "meta time"}
    page.write_page(
        path,
        "scored.html",
        title=path.stem,
        model=model,
        threshold=threshold,
        summary=summary,
        scored=len(results),
        flagged=summary.flagged,
        sensors=[(model.sensors[x], sample.blamed[x] / max(summary.flagged, 1)) for x in sensors],
        groups={name: rank_groups(results[key], flags) for name, key in categories.items()},
        figures=figures,
    )


def _over_time(results: pl.DataFrame, title: str, threshold: float) -> Figure:
    times = as_times(results["meta time"]) if title else None
    if times is None or times.null_count() == len(times):
        times, title = results["row"], "Row"
    low, high = histogram.score_range(results["score"].to_numpy(), threshold)
    table = results.select("flag", pl.col("score").clip(low, high), at=times)
    at = pl.col("at").to_physical().cast(pl.Float64)
    spans = (
        table.filter(at.is_finite())
        .group_by(span=((at - at.min()) / (at.max() - at.min()) * SPANS).floor())
        .agg(pl.min("at"), middle=pl.median("score"), top=pl.max("score"), flags=pl.sum("flag"))
        .sort("at")
    )
    x = spans["at"].to_list() if times.dtype.is_numeric() else spans["at"].cast(pl.String).to_list()
    colours = np.where(spans["flags"].to_numpy() > 0, ORANGE, BLUE + "66")
    hover = {"text": [f"{count:,} flagged" for count in spans["flags"]], "showlegend": False}
    traces = [
        markers("highest", x, spans["top"].to_list(), size=5, color=colours) | hover,
        line("median", x, spans["middle"].to_list(), color=BLUE, width=1),
        histogram.threshold_line(threshold, x=x[:1] + x[-1:], y=[threshold] * 2),
    ]
    return figure(traces, {"title": title}, {"title": "Score", "type": "log", "dtick": 1})


def _bounds(*groups: Floats) -> tuple[float, float]:
    """The axis range. Values outside it, such as broken readings, are drawn at the edge."""
    valid = [values[np.abs(values) < 1e30] for values in groups]
    ends = [np.quantile(x, [0.002, 0.998], method="nearest") for x in valid if len(x)]
    low, high = (float(np.min(ends)), float(np.max(ends))) if ends else (0, 0)
    margin = (high - low) / 20 or abs(low) / 100 or 0.5
    return low - margin, high + margin


def _distribution(all_rows: Floats, flagged: Floats) -> Figure:
    edges = np.linspace(*_bounds(all_rows, flagged), 51)
    traces = []
    for name, values, colour in (("all", all_rows, BLUE), ("flagged", flagged, ORANGE)):
        if len(values):
            counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
            traces.append(histogram.steps(name, edges, counts / len(values), colour))
    return figure(traces, {"exponentformat": "SI"}, {"tickformat": ".0%"}, showlegend=False)


def _scatter(model: Model, normal: Floats, flagged: Floats, across: int, up: int) -> Figure:
    bounds = np.array([_bounds(normal[:, index], flagged[:, index]) for index in (across, up)])
    star = {"size": 20, "symbol": "star", "line": {"color": "white", "width": 1.5}}
    kinds = ("normal", normal, BLUE, GREEN), ("flagged", flagged, ORANGE, INK)
    clouds, centres = [], []
    for name, values, colour, star_colour in kinds:
        if len(values):
            points = values[:, [across, up]].clip(*bounds.T)
            x, y = (pl.Series(column, nan_to_null=True) for column in points.T)
            clouds.append(markers(name, list(x), list(y), size=4, color=colour, opacity=0.5))
            centre = [x.mean()], [y.mean()]
            centres.append(markers(f"centre of the {name}", *centre, color=star_colour, **star))
    axes = ({"title": model.sensors[index], "exponentformat": "SI"} for index in (across, up))
    return figure(clouds + centres, *axes)
