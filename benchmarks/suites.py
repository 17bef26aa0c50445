"""The labelled suites and their protocols. A detector is `fit(table) -> judge`, where
`judge(table)` gives each row's score and whether it is flagged. Training never sees a label.
"""

from collections import defaultdict
from itertools import product

import numpy as np
import polars as pl

from benchmarks.measures import average_precision, tolerance, vus_pr
from latentwatch_training.search.roc import auc

RATE = 0.01


def cases(data, suite):
    """For each file: its training rows, and its other runs with their labels."""
    for path in sorted((data / suite).glob("*.parquet")):
        runs = pl.read_parquet(path).partition_by("run", as_dict=True, include_key=False)
        training = runs.pop(("train",)).drop("anomaly")
        yield (
            path,
            training,
            {
                name: (t.drop("anomaly"), t["anomaly"].to_numpy() == 1)
                for (name,), t in runs.items()
            },
        )


def judged(data, suite, fit):
    for _, training, runs in cases(data, suite):
        table, labels = runs["test"]
        yield *fit(training)(table), labels


def tep(data, fit, damage=lambda table: table):
    [(_, training, runs)] = cases(data, "tep")
    judge = fit(training)
    normal_scores, normal_flags = judge(damage(runs.pop("normal")[0]))
    faults = [[x[labels] for x in judge(damage(table))] for table, labels in runs.values()]
    limit = np.sort(normal_scores)[-10]
    return {
        "tep: detected at the published limit": np.mean([scores > limit for scores, _ in faults]),
        "tep: detected at own threshold": np.mean([flags for _, flags in faults]),
        "tep: false alarms": normal_flags.mean(),
    }


def tep_with_gaps(data, fit):
    random = np.random.default_rng(0)

    def damage(table):
        sensors = table.drop("time")
        values = np.where(random.random(sensors.shape) < 0.1, np.nan, sensors.to_numpy())
        return table.select("time").hstack(pl.DataFrame(values, sensors.columns))

    return {f"{name}, 10% missing": value for name, value in tep(data, fit, damage).items()}


def skab(data, fit):
    _, flags, labels = map(np.concatenate, zip(*judged(data, "skab", fit), strict=True))
    return {
        "skab: F1": 2 * np.sum(flags & labels) / (flags.sum() + labels.sum()),
        "skab: false alarms": flags[~labels].mean(),
    }


def servers(data, fit):
    results = [
        (average_precision(scores, labels), flags[~labels].mean())
        for scores, flags, labels in judged(data, "servers", fit)
    ]
    precisions, false_alarms = zip(*results, strict=True)
    return {
        "servers: average precision": np.mean(precisions),
        "servers: median false alarms": np.median(false_alarms),
    }


def telemetry(data, fit):
    results = []
    for _, training, runs in cases(data, "telemetry"):
        table, labels = runs["test"]
        window = tolerance(table.drop("time").to_numpy()[:, 0].astype(float))
        results.append(vus_pr(fit(training)(table)[0], labels, window))
    return {"telemetry: VUS-PR": np.mean(results)}


def injected(data, fit):
    detected, after_spikes = [], []
    for _, training, runs in cases(data, "injected"):
        judge, by_kind = fit(training), defaultdict(list)
        normal_scores, normal_flags = judge(runs.pop("normal")[0])
        limit = np.quantile(normal_scores, 0.99)
        for name, (table, labels) in runs.items():
            scores, flags = judge(table)
            by_kind[name.partition("-")[0]].append(np.mean(scores[labels] > limit))
            if name.startswith("spike"):
                extra = flags & ~normal_flags
                after_spikes += [extra[at + 1 : at + 30].sum() for at in np.flatnonzero(labels)]
        detected.append(np.mean([np.mean(shares) for shares in by_kind.values()]))
    return {
        "injected: detected": np.mean(detected),
        "injected: most rows flagged after a spike": max(after_spikes),
    }


def rounded(table):
    """To three significant digits, but for the sensors that this would leave constant."""
    coarse = table.select(pl.exclude("time").cast(pl.Float64).round_sig_figs(3))
    return table.with_columns(column for column in coarse if column.n_unique() > 1)


def precision(data, fit):
    figures = {}
    for suite in ("tep", "skab", "servers", "tabular", "telemetry", "injected"):
        rates = []
        for _, training, runs in cases(data, suite):
            (table, labels), judge = runs.get("normal") or runs["test"], fit(training)
            rates.append([judge(x)[1][~labels].mean() for x in (table, rounded(table))])
        fine, coarse = np.mean(rates, axis=0)
        figures |= {f"{suite}: mean false alarms": fine, f"{suite}: the same, rounded": coarse}
    return figures


def tabular(data, fit):
    results = [
        (auc(s[~labels], s[labels]), flags[~labels].mean())
        for s, flags, labels in judged(data, "tabular", fit)
    ]
    aucs, false_alarms = zip(*results, strict=True)
    return {
        "tabular: AUROC": np.mean(aucs),
        "tabular: median false alarms": np.median(false_alarms),
    }


def causes(data, train):
    """How often the first sensor named is one that the data's authors blame."""
    hits = []
    for path, training, runs in cases(data, "servers"):
        model, table = train(training, false_alarm_rate=RATE), runs["test"][0]
        history, values = (t.select(model.sensors).to_numpy() for t in (training, table))
        distances = np.abs(values - history.mean(axis=0)) / np.maximum(history.std(axis=0), 1e-6)
        scores, own = model.score(table), []
        for line in path.with_suffix(".causes.txt").read_text().split():
            span, _, numbers = line.partition(":")
            first, last = map(int, span.split("-"))
            rows, guilty = range(first, last + 1), [f"metric_{n}" for n in numbers.split(",")]
            named = [top[0].name for top in scores.top_sensors(rows)]
            farthest = np.array(model.sensors)[distances[rows].argmax(axis=1)]
            own.append([np.isin(names, guilty).mean() for names in (named, farthest)])
        hits.append(np.mean(own, axis=0))
    return dict(
        zip(
            ("servers: first sensor right", "servers: the same by z-scores"),
            np.mean(hits, 0),
            strict=True,
        )
    )


def waterworks(data, train):
    [(_, training, runs)] = cases(data, "waterworks")
    table, labels = runs["test"]
    flags = train(training).score(table).is_anomaly
    events = np.cumsum(np.diff(labels * 1, prepend=0) == 1)
    return {
        "waterworks: events caught, of 46": len(set(events[labels & flags])),
        "waterworks: normal rows flagged": flags[~labels].mean(),
    }


def turbofans(data, train):
    """Train on the first 60 cycles of 60 engines; early rows are the first 60 of the others."""
    engines = pl.read_parquet(data / "fleet" / "turbofans.parquet")
    options = {"asset_column": "unit", "time_column": "cycle", "first": 60, "asset_baseline": 22}
    model, others = (
        train(engines.filter(pl.col("unit") <= 60), **options),
        engines.filter(pl.col("unit") > 60),
    )
    others = others.with_columns(
        flag=model.score(others).is_anomaly, left=pl.max("cycle").over("unit") - pl.col("cycle")
    )
    warned = (
        others.filter(pl.col("cycle") > 60, pl.col("left") >= 20)
        .group_by("unit")
        .agg(pl.any("flag"))
    )
    return {
        "turbofans: warned 20 cycles ahead": warned["flag"].sum() / 40,
        "turbofans: early rows flagged": others.filter(pl.col("cycle") <= 60)["flag"].mean(),
    }


def dirty_history(data, train):
    """Tennessee Eastman, trained with 2% of its rows from a fault and one reading of 7999."""
    [(_, training, runs)] = cases(data, "tep")
    dirty = training.clone()
    for start, fault in ((100, "fault_01"), (420, "fault_04")):
        rows = runs[fault][0][300:305].with_columns(training["time"][start : start + 5])
        dirty = pl.concat([dirty[:start], rows, dirty[start + 5 :]])
    dirty[250, "xmeas_9"] = 7999
    model = train(dirty, false_alarm_rate=RATE)
    figures = tep(data, lambda _: lambda table: ((s := model.score(table)).score, s.is_anomaly))
    return {f"{name}, dirty history": value for name, value in figures.items()}


def gross_faults(_, train):
    """Simulated: a small shift in one sensor, after a history with and without 2% of far rows."""
    random, figures, rows = np.random.default_rng(0), defaultdict(list), np.arange(4000)
    for sensors, noise, is_timed in product((6, 20, 50), (0.1, 0.5), (False, True)):
        mixing = random.normal(size=(3, sensors)) / np.sqrt(3)
        history, later = (
            random.uniform(-1.7, 1.7, (len(rows), 3)) @ mixing
            + random.normal(0, noise, (len(rows), sensors))
            for _ in range(2)
        )
        dirty, far = history.copy(), random.choice(rows, len(rows) // 50, replace=False)
        offsets = random.uniform(6, 12, len(far)) * random.choice([-1, 1], len(far))
        faulty = random.integers(sensors, size=len(far))
        dirty[far, faulty] += offsets * history.std(axis=0)[faulty]
        is_shifted = rows % 200 >= 100
        shifted = random.integers(sensors, size=len(rows))[rows // 100]
        later[rows, shifted] += is_shifted * noise * (4 if is_timed else 8)
        times = {"time": 1.7e9 + rows} if is_timed else {}
        for name, values in (("a clean history", history), ("one with gross faults", dirty)):
            model = train(pl.DataFrame(values).with_columns(**times), bottleneck=3)
            flags = model.score(pl.DataFrame(later).with_columns(**times)).is_anomaly
            figures[f"small shift: detected after {name}"].append(flags[is_shifted].mean())
    return {name: np.mean(shares) for name, shares in figures.items()}
