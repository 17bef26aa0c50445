"""The report on a scored file. Every figure summarises, so its size does not grow with the rows."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from latentwatch.batch import Floats
from latentwatch.blame import SensorShare
from latentwatch.model import Model, Scores
from latentwatch.times import read_times
from latentwatch_training.report.histogram import (
    score_histogram,
    score_range,
    steps,
    threshold_line,
)
from latentwatch_training.report.page import BLUE, GREEN, INK, ORANGE, Figure, figure, write_page
from latentwatch_training.report.suspects import rank_groups

Mask = NDArray[np.bool_]

SPANS = 600  # along the time axis
POINTS = 3000  # of each kind in the scatter
SENSORS = 60  # that get a histogram
SAMPLE = 200_000  # rows that stand for all in the histograms
BLAMED_ROWS = 5000


def write_score_report(
    path: Path,
    scores: Scores,
    times: pl.Series | None,
    groups: Mapping[str, pl.Series],
) -> None:
    model = scores.model
    scored, flags = ~np.isnan(scores.score), scores.is_anomaly
    figures, sensors = {}, []
    if scored.any():
        values, blamed = scores.batch.values, _sample(flags, BLAMED_ROWS)
        everyone, flagged = values[_sample(scored, SAMPLE)], values[blamed]
        sensors = _rank_sensors(model, everyone, scores.top_sensors(blamed))
        figures["time"] = _over_time(scores, scored, times)
        figures["histogram"] = score_histogram({"all rows": scores.score[scored]}, scores.threshold)
        normal = values[_sample(scored & ~flags, POINTS)]
        first, second = (place for place, _ in sensors[:2])
        figures["scatter"] = _scatter(model, normal, flagged[:POINTS], first, second)
        for rank, (place, _) in enumerate(sensors[:SENSORS]):
            figures[f"sensor-{rank}"] = _distribution(everyone[:, place], flagged[:, place])
    write_page(
        path,
        "scored.html",
        title=path.stem,
        model=model,
        scores=scores,
        scored=int(scored.sum()),
        flagged=int(flags.sum()),
        sensors=[(model.sensors[place], share) for place, share in sensors[:SENSORS]],
        groups={
            name: rank_groups(column.filter(scored), flags[scored])
            for name, column in groups.items()
        },
        figures=figures,
    )


def _sample(rows: Mask, most: int) -> NDArray[np.intp]:
    return np.random.default_rng(0).permutation(np.flatnonzero(rows))[:most]


def _rank_sensors(
    model: Model, everyone: Floats, flagged: list[list[SensorShare]]
) -> list[tuple[int, float]]:
    """Each sensor's place, and the share of flagged rows in which it is blamed first."""
    blamed = dict.fromkeys(model.sensors, 0.0)
    for top in flagged:
        blamed[top[0].name] += 1 / len(flagged)
    shares = list(blamed.values())
    moves = np.fmax.reduce(everyone) > np.fmin.reduce(everyone)
    return sorted(enumerate(shares), key=lambda item: (-item[1], not moves[item[0]]))


def _over_time(scores: Scores, scored: Mask, column: pl.Series | None) -> Figure:
    times = None if column is None else read_times(column)
    if times is None or times.null_count() == len(times):
        times, title = pl.int_range(1, len(scores) + 1, eager=True), "Row"
    else:
        title = times.name
    low, high = score_range(scores.score[scored], scores.threshold)
    table = pl.DataFrame(
        {"at": times, "score": scores.score.clip(low, high), "flag": scores.is_anomaly}
    )
    at = pl.col("at").to_physical().cast(pl.Float64)
    spans = (
        table.filter(pl.Series(scored) & at.is_finite())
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
        threshold_line(scores.threshold, x=x[:1] + x[-1:], y=[scores.threshold] * 2),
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
