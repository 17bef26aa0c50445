"""The report on a scored file. Every figure summarises, so its size does not grow with the rows."""

from pathlib import Path

import numpy as np
import polars as pl

from latentwatch.batch import Floats
from latentwatch.formats.series import as_times
from latentwatch.model.model import Model
from latentwatch.offline import Summary
from latentwatch_training.report.group_ranking import rank_groups
from latentwatch_training.report.histogram import (
    score_histogram,
    score_range,
    steps,
    threshold_line,
)
from latentwatch_training.report.page import BLUE, GREEN, INK, ORANGE, Figure, figure, write_page
from latentwatch_training.report.sampling import ReportSample

SPANS = 600  # along the time axis
POINTS = 3000  # of each kind in the scatter
SENSORS = 60  # that get a histogram


def write_score_report(
    path: Path, model: Model, threshold: float, summary: Summary, sample: ReportSample
) -> None:
    verdicts, figures, sensors = sample.verdicts(), {}, []
    everyone, flagged = sample.everyone.rows, sample.flagged.rows
    if len(verdicts):
        moves = np.fmax.reduce(everyone) > np.fmin.reduce(everyone)
        blamed = np.array([sample.blamed[place] for place in range(len(moves))])
        sensors = np.lexsort((~moves, -blamed))[:SENSORS].tolist()
        figures["time"] = _over_time(verdicts, sample.columns.get("meta time", ""), threshold)
        figures["histogram"] = score_histogram(
            {"all rows": verdicts["score"].to_numpy()}, threshold
        )
        figures["scatter"] = _scatter(
            model, sample.normal.rows[:POINTS], flagged[:POINTS], *sensors[:2]
        )
        for rank, place in enumerate(sensors):
            figures[f"sensor-{rank}"] = _distribution(everyone[:, place], flagged[:, place])
    groups = {name: key for key, name in sample.columns.items() if key != "meta time"}
    write_page(
        path,
        "scored.html",
        title=path.stem,
        model=model,
        threshold=threshold,
        summary=summary,
        scored=len(verdicts),
        flagged=summary.flagged,
        sensors=[(model.sensors[x], sample.blamed[x] / max(summary.flagged, 1)) for x in sensors],
        groups={
            name: rank_groups(verdicts[key], verdicts["flag"].to_numpy())
            for name, key in groups.items()
        },
        figures=figures,
    )


def _over_time(verdicts: pl.DataFrame, title: str, threshold: float) -> Figure:
    times = as_times(verdicts["meta time"]) if title else None
    if times is None or times.null_count() == len(times):
        times, title = verdicts["row"], "Row"
    low, high = score_range(verdicts["score"].to_numpy(), threshold)
    table = verdicts.select("flag", pl.col("score").clip(low, high), at=times)
    at = pl.col("at").to_physical().cast(pl.Float64)
    spans = (
        table.filter(at.is_finite())
        .group_by(span=((at - at.min()) / (at.max() - at.min()) * SPANS).floor())
        .agg(pl.min("at"), middle=pl.median("score"), top=pl.max("score"), flags=pl.sum("flag"))
        .sort("at")
    )
    x = spans["at"].to_list() if times.dtype.is_numeric() else spans["at"].cast(pl.String).to_list()
    colours = np.where(spans["flags"].to_numpy() > 0, ORANGE, BLUE + "66")
    highest = {
        "y": spans["top"].to_list(),
        "mode": "markers",
        "marker": {"size": 5, "color": colours},
    }
    hover = {"text": [f"{count:,} flagged" for count in spans["flags"]], "showlegend": False}
    median = {"y": spans["middle"].to_list(), "mode": "lines", "line": {"color": BLUE, "width": 1}}
    traces: list[Figure] = [
        {"name": "highest", "x": x, **highest, **hover},
        {"name": "median", "x": x, **median},
        threshold_line(threshold, x=x[:1] + x[-1:], y=[threshold] * 2),
    ]
    return figure(traces, {"title": title}, {"title": "Score", "type": "log", "dtick": 1})


def _bounds(*groups: Floats) -> tuple[float, float]:
    """The range to draw. What lies beyond it, a broken reading say, is drawn at the edge."""
    sound = [values[np.abs(values) < 1e30] for values in groups]
    ends = [
        np.quantile(values, [0.002, 0.998], method="nearest") for values in sound if len(values)
    ]
    low, high = (float(np.min(ends)), float(np.max(ends))) if ends else (0, 0)
    margin = (high - low) / 20 or abs(low) / 100 or 0.5
    return low - margin, high + margin


def _distribution(everyone: Floats, flagged: Floats) -> Figure:
    edges = np.linspace(*_bounds(everyone, flagged), 51)
    traces = [
        steps(
            name,
            edges,
            np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / len(values),
            colour,
        )
        for name, values, colour in (("all", everyone, BLUE), ("flagged", flagged, ORANGE))
        if len(values)
    ]
    return figure(traces, {"exponentformat": "SI"}, {"tickformat": ".0%"}, showlegend=False)


def _scatter(model: Model, normal: Floats, flagged: Floats, across: int, up: int) -> Figure:
    bounds = np.array([_bounds(normal[:, place], flagged[:, place]) for place in (across, up)])
    clouds, centres = [], []
    for name, values, colour, star in (
        ("normal", normal, BLUE, GREEN),
        ("flagged", flagged, ORANGE, INK),
    ):
        if len(values):
            x, y = values[:, [across, up]].clip(*bounds.T).T
            dots = {"size": 4, "color": colour, "opacity": 0.5}
            clouds.append(
                {"name": name, "x": _plain(x), "y": _plain(y), "mode": "markers", "marker": dots}
            )
            mark = {
                "size": 20,
                "color": star,
                "symbol": "star",
                "line": {"color": "white", "width": 1.5},
            }
            centre = {
                "x": [pl.Series(x, nan_to_null=True).mean()],
                "y": [pl.Series(y, nan_to_null=True).mean()],
                "mode": "markers",
                "marker": mark,
            }
            centres.append({"name": f"centre of the {name}", **centre})
    axes = ({"title": model.sensors[place], "exponentformat": "SI"} for place in (across, up))
    return figure(clouds + centres, *axes)


def _plain(values: Floats) -> list[float | None]:
    return pl.Series(values, nan_to_null=True).to_list()
