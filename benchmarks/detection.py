"""The labelled suites through the public interface, beside PyOD.

python -m benchmarks.detection --data FOLDER [--seeds 0 1 2] [--peers]
"""

import argparse
import copy
import logging
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks import suites
from latentwatch.model.scoring import Scorer
from latentwatch_training import train

SUITES = (suites.tep, suites.tep_with_gaps, suites.skab, suites.servers, suites.tabular)
HISTORIES = (suites.causes, suites.dirty_history, suites.waterworks, suites.turbofans)
TERMS = ("reconstruction", "hotelling", "nearest", "jump", "persistence")
FREE_OF_THRESHOLD = (
    "tep: detected at the published limit",
    "servers: average precision",
    "tabular: AUROC",
)


def remembering(seed):
    """`train`, which fits each table once however many figures use it."""
    models = {}

    def train_once(table, **options):
        key = table.hash_rows().sum(), repr(options)
        if key not in models:
            models[key] = train(table, seed=seed, **options)
        return models[key]

    return train_once


def ours(train_once, without, table):
    model = train_once(table, false_alarm_rate=suites.RATE)
    if without:  # a weight of zero would switch history off, so it is made negligible
        model, blend = copy.copy(model), model.manifest.blend
        blend = replace(blend, **{without: 1e-12 * getattr(blend, without)})
        model.scorer = Scorer(model.graph, replace(model.manifest, blend=blend), f"{model.id}:")
    return lambda rows: ((scores := model.score(rows)).score, scores.is_anomaly)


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
    logging.disable(logging.WARNING)
    results, ablation = (defaultdict(lambda: defaultdict(list)) for _ in range(2))

    def note(column, figures):
        for figure, value in figures.items():
            column[figure].append(float(value))

    for seed in options.seeds:
        train_once = remembering(seed)
        for suite in SUITES:
            note(results["latentwatch"], suite(options.data, partial(ours, train_once, None)))
        for history in HISTORIES:
            note(results["latentwatch"], history(options.data, train_once))
        for term in TERMS:
            for suite in (suites.tep, suites.servers, suites.tabular):
                figures = suite(options.data, partial(ours, train_once, term))
                note(
                    ablation[f"no {term}"],
                    {k: v for k, v in figures.items() if k in FREE_OF_THRESHOLD},
                )
    if options.peers:
        from pyod.models.auto_encoder import AutoEncoder
        from pyod.models.knn import KNN

        for name, kind in (
            ("PyOD AutoEncoder", partial(AutoEncoder, verbose=0)),
            ("PyOD KNN", KNN),
        ):
            for suite in (suites.tep, suites.skab, suites.servers, suites.tabular):
                note(results[name], suite(options.data, partial(pyod, kind)))
    for columns in filter(None, (results, ablation)):
        show(columns)


if __name__ == "__main__":
    main()
