"""The report on a training run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from latentwatch.formats.timestamps import format_time
from latentwatch_training.pipeline import TrainingRun
from latentwatch_training.report import page
from latentwatch_training.report.histogram import score_histogram
from latentwatch_training.report.page import BLUE, GREEN, GREY, INK, ORANGE, Figure, figure, line
from latentwatch_training.report.verdict import give_verdict
from latentwatch_training.search.bottleneck import Trial
from latentwatch_training.search.hidden import Grid, influence


def write_training_report(run: TrainingRun, path: Path) -> None:
    manifest = run.model.manifest
    figures = {
        "auc": _auc_by_size(run),
        "roc": _roc_curves(run),
        "histogram": score_histogram(run.scores, manifest.threshold),
    }
    if run.chosen.curves:
        figures["training"] = _training_curves(run)
    if run.grid:
        figures["layers"] = _layers(run.grid)
    zone = run.recipe.time_zone  # so that a period can be copied to --exclude
    page.write_page(
        path,
        "training.html",
        title=path.stem,
        run=run,
        manifest=manifest,
        verdict=give_verdict(run),
        pca={trial.size: trial.point for trial in run.pca},
        influence=influence(run.grid) if run.grid else {},
        format_seconds=lambda seconds: (
            "" if np.isnan(seconds) else str(format_time(seconds, zone))[:19].replace("T", " ")
        ),
        figures=figures,
    )


def _curve(name: str, trials: Sequence[Trial], field: str, **style: object) -> Figure:
    sizes, aucs = [t.size for t in trials], [getattr(t.point, field) for t in trials]
    return line(name, sizes, aucs, **style) | {"mode": "lines+markers", "marker": {"size": 5}}


def _size_axis(trials: Sequence[Trial]) -> Figure:
    sizes = sorted({trial.size for trial in trials})
    ticks = [x for x in sizes if len(sizes) <= 8 or x.bit_count() == 1 or x == sizes[-1]]
    return {"title": "Bottleneck size", "type": "log", "tickvals": ticks}


def _auc_by_size(run: TrainingRun) -> Figure:
    own, chosen = ("PCA" if run.recipe.network == "pca" else "autoencoder"), run.chosen.point
    traces = [
        _curve(own, run.trials, "auc", color=BLUE, width=2.5),
        _curve(f"{own}, one column", run.trials, "one_column_auc", color=BLUE, dash="dot"),
    ]
    if own != "PCA":
        traces += [
            _curve("PCA", run.pca, "auc", color=GREY),
            _curve("PCA, one column", run.pca, "one_column_auc", color=GREY, dash="dot"),
        ]
    if chosen.labelled_auc is not None:
        traces.append(_curve("labelled anomalies", run.trials, "labelled_auc", color=GREEN))
    ring = {"size": 16, "color": ORANGE, "symbol": "circle-open", "line": {"width": 3}}
    size = chosen.bottleneck
    traces.append(page.markers(f"chosen: {size}", [size], [chosen.auc], **ring))
    return figure(traces, _size_axis([*run.trials, *run.pca]), {"title": "AUC"})


def _neighbours(run: TrainingRun) -> list[tuple[Trial, str]]:
    """The trials to plot, with colours: the chosen size, the one before it, and both ends."""
    at = run.trials.index(run.chosen)
    colours = {0: GREY, len(run.trials) - 1: GREEN, max(at - 1, 0): BLUE, at: ORANGE}
    return [(run.trials[index], colours[index]) for index in sorted(colours)]


def _name(trial: Trial, run: TrainingRun) -> str:
    return f"size {trial.size}" + " (chosen)" * (trial is run.chosen)


def _roc_curves(run: TrainingRun) -> Figure:
    def trace(name: str, trial: Trial, **style: object) -> Figure:
        return line(name, *np.round(trial.roc, 5), **style)

    traces = [trace(_name(trial, run), trial, color=colour) for trial, colour in _neighbours(run)]
    if run.recipe.network != "pca":
        best = max(run.pca, key=lambda trial: round(trial.point.auc, 4))
        traces.append(trace(f"PCA, size {best.size}", best, color=INK, dash="dot", width=1))
    x = {"title": "Normal rows flagged", "tickformat": ".0%"}
    return figure(traces, x, {"title": "Permuted rows flagged", "tickformat": ".0%"})


def _training_curves(run: TrainingRun) -> Figure:
    traces: list[Figure] = []
    for trial, colour in _neighbours(run):
        assert trial.curves
        name, curves, group = _name(trial, run), trial.curves, {"legendgroup": colour}
        solid = line(name, curves.steps, curves.validation, color=colour)
        dotted = line(name, curves.steps, curves.calibration, color=colour, dash="dot", width=1)
        traces += [solid | group, dotted | group | {"showlegend": False}]
    return figure(traces, {"title": "Step"}, {"title": "Mean reconstruction error", "type": "log"})


def _layers(grid: Grid) -> Figure:
    styles = [(c, dash) for c in (GREEN, BLUE, ORANGE) for dash in ("dot", "solid", "dash")]
    traces = [
        _curve(",".join(map(str, layers)), trials, "auc", color=colour, dash=dash)
        for (layers, trials), (colour, dash) in zip(grid.items(), styles, strict=True)
    ]
    return figure(traces, _size_axis(next(iter(grid.values()))), {"title": "AUC"})
