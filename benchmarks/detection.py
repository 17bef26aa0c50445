"""The labelled suites through the public interface, beside a linear twin and the peers.

python -m benchmarks.detection --data FOLDER [--seeds 0 1 2] [--peers]
"""

import argparse
import copy
import logging
import multiprocessing
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks import suites
from benchmarks.peers import classical
from latentwatch.model.scoring import Scorer
from latentwatch_training import train
from latentwatch_training.calibration import auto_score
from latentwatch_training.data.folds import FOLDS

RANKED = (suites.tep, suites.servers, suites.tabular, suites.telemetry, suites.injected)
SUITES = (*RANKED, suites.skab)
HISTORIES = (
    suites.causes,
    suites.dirty_history,
    suites.gross_faults,
    suites.waterworks,
    suites.turbofans,
)
TERMS = ("trend", "forecast", "shift", "jump", "nearest")
FREE_OF_THRESHOLD = (
    "tep: detected at the published limit",
    "servers: average precision",
    "tabular: AUROC",
    "telemetry: VUS-PR",
    "injected: detected",
)


def remembering(**fixed):
    """`train`, which fits each table once however many figures use it."""
    models = {}

    def train_once(table, **options):
        key = table.hash_rows().sum(), repr(options)
        if key not in models:
            models[key] = train(table, **fixed, **options)
        return models[key]

    return train_once


def ours(train_once, without, table):
    model = train_once(table, false_alarm_rate=suites.RATE)
    if without:
        model, scoring = copy.copy(model), model.manifest.scoring
        scoring = replace(scoring, alone=lacking(scoring.alone, without))
        if series := scoring.series:
            scoring = replace(
                scoring, series=replace(series, steady=lacking(series.steady, without))
            )
        model.scorer = Scorer(model.graph, replace(model.manifest, scoring=scoring), f"{model.id}:")
    return lambda rows: ((scores := model.score(rows)).score, scores.is_anomaly)


def lacking(mixes, prefix):
    """The mixes without some terms. The others make up for their power."""
    kept = []
    for own in mixes:
        if terms := {name: x for name, x in own.terms.items() if not name.startswith(prefix)}:
            gain = sum(x.power for x in own.terms.values()) / sum(x.power for x in terms.values())
            terms = {name: replace(x, power=gain * x.power) for name, x in terms.items()}
            kept.append(replace(own, terms=terms))
    return tuple(kept)


def figures_of(chosen, data, fit):
    return {name: float(x) for suite in chosen for name, x in suite(data, fit).items()}


def run_ours(data, seed):
    """The figures by column: with the whole score, and with one kind of term taken out."""
    train_once = remembering(seed=seed)
    chosen, fit = (*SUITES, suites.tep_with_gaps, suites.precision), partial(ours, train_once, None)
    columns = {
        "latentwatch": figures_of(chosen, data, fit) | figures_of(HISTORIES, data, train_once)
    }
    for term in TERMS:
        figures = figures_of(RANKED, data, partial(ours, train_once, term))
        columns[f"no {term}"] = {name: figures[name] for name in FREE_OF_THRESHOLD}
    return columns


def run_twin(data):
    """With no network, the residuals are the readings, which are whitened with a ridge."""
    networks = [torch.nn.Hardtanh(-1e-30, 1e-30)] * (FOLDS + 1)
    fit = partial(ours, remembering(bottleneck=1, steps=20), None)
    with mock.patch.object(auto_score, "fit_folds", return_value=networks):
        return {"linear twin": figures_of(SUITES, data, fit)}


def run_classical(data):
    peers = {"Hotelling": classical.hotelling, "PCA T2": classical.pca_t2, "PCA Q": classical.pca_q}
    return {
        name: figures_of(SUITES, data, partial(classical.fit, statistic, suites.RATE))
        for name, statistic in peers.items()
    }


def run_pyod(data):
    from pyod.models.auto_encoder import AutoEncoder
    from pyod.models.knn import KNN

    peers = {"PyOD AutoEncoder": partial(AutoEncoder, verbose=0), "PyOD KNN": KNN}
    chosen = suites.tep, suites.skab, suites.servers, suites.tabular
    return {name: figures_of(chosen, data, partial(pyod, kind)) for name, kind in peers.items()}


def quietly(job):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # there is a process for each core
    return job()


def pyod(kind, table):
    """At its defaults, on standardised data, with the threshold set for the same rate."""
    sensors = [name for name in table.columns if name != "time"]
    history = table.select(sensors).to_numpy().astype(float)
    centre, scale = history.mean(axis=0), np.where(np.ptp(history, axis=0), history.std(axis=0), 1)
    detector = kind(contamination=suites.RATE).fit((history - centre) / scale)

    def judge(rows):
        scores = detector.decision_function((rows.select(sensors).to_numpy() - centre) / scale)
        return scores, scores > detector.threshold_

    return judge


def show(columns):
    """Each column is a name and, for each figure, its value in every run."""
    print(f"\n| Figure | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for figure in next(iter(columns.values())):
        cells = []
        for runs in (column.get(figure, []) for column in columns.values()):
            spread = f" ({min(runs):.4g} to {max(runs):.4g})" if len(set(runs)) > 1 else ""
            cells.append(f"{np.mean(runs):.4g}{spread}" if runs else "")
        print(f"| {figure} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--peers", action="store_true", help="needs `pip install pyod tqdm`")
    options = parser.parse_args()
    jobs = [partial(run_ours, options.data, seed) for seed in options.seeds]
    jobs += [
        partial(x, options.data) for x in (run_twin, run_classical, *[run_pyod] * options.peers)
    ]
    results, ablation = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    with multiprocessing.get_context("spawn").Pool() as pool:
        for columns in pool.imap(quietly, jobs):
            for name, figures in columns.items():
                for figure, value in figures.items():
                    (ablation if name.startswith("no ") else results)[name][figure].append(value)
    for columns in filter(None, (results, ablation)):
        show(columns)


if __name__ == "__main__":
    main()
