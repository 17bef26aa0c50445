"""Say in plain words whether a model can be relied on."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from latentwatch.formats.timestamps import FIRST_UNIX_TIME
from latentwatch_training.calibration.thresholds import likely_rates
from latentwatch_training.pipeline import TrainingRun

CHANCE_AUC = 0.6  # below this, the model cannot tell permuted rows from normal ones
WEAK_AUC = 0.8
FLAT_SPAN = 0.01  # of AUC, over all sizes and on both faulty blocks
MIN_ROWS, ROWS_PER_SENSOR = 200, 5


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "caution", "poor"]
    headline: str
    findings: list[str]


def give_verdict(run: TrainingRun) -> Verdict:
    manifest, point = run.model.manifest, run.chosen.point
    sensors, rows = len(manifest.sensors), manifest.calibration_rows + manifest.validation_rows
    poor, cautions = [], []
    if point.auc < CHANCE_AUC:
        poor.append(
            f"The curve is flat, near chance (AUC {point.auc:.2f}): no relation between these "
            "sensors holds through the history. The model can only notice readings far outside "
            "their usual range. Add sensors that depend on one another, or train on a "
            "steadier period."
        )
    elif point.auc < WEAK_AUC:
        cautions.append(
            f"The sensors are only loosely related (AUC {point.auc:.2f}), so a fault that keeps "
            "every reading in its usual range may pass."
        )
    needed = max(MIN_ROWS, 0 if run.recipe.shape else ROWS_PER_SENSOR * sensors)
    if rows < needed:
        poor.append(
            f"There are too few rows: {rows:,} cannot show how {sensors} sensors behave. "
            f"Train on at least {needed:,}."
        )
    samples = manifest.calibration.independent_samples
    if samples * manifest.false_alarm_rate < 1:
        cautions.append(
            f"The {len(run.scores['validation']):,} held-out rows are worth about {samples:,.0f} "
            f"independent ones, too few to show a false-alarm rate of "
            f"{manifest.false_alarm_rate:g}. The threshold is set higher to allow for that; "
            "more history would make it more precise."
        )
    findings = [*poor, *cautions, _expected_flags(run), *_observations(run)]
    if poor:
        return Verdict("poor", "This data cannot support a dependable model.", findings)
    if cautions:
        return Verdict("caution", "The model is usable, with care.", findings)
    return Verdict("good", "The model is fit for use.", findings)


def _expected_flags(run: TrainingRun) -> str:
    manifest = run.model.manifest
    records, per = 10_000.0, "in 10,000 records"
    if (period := manifest.conditioning.period) and np.nanmin(run.rows.seconds) > FIRST_UNIX_TIME:
        records, per = 86_400 / period, "a day" + " for each asset" * bool(manifest.asset_column)
    rates = likely_rates(manifest.calibration, manifest.false_alarm_rate)
    low, high = (f"{float(f'{rate * records:.2g}'):,g}" for rate in rates)
    return f"While the plant runs as it did, expect from {low} to {high} false flags {per}."


def _observations(run: TrainingRun) -> list[str]:
    point, sweep = run.chosen.point, run.model.manifest.sweep
    size, sensors = point.bottleneck, len(run.model.sensors)
    found = [
        f"With {size} latent variable{'s' * (size > 1)} for {sensors} sensors, it ranks a "
        f"permuted row above a normal one {point.auc:.1%} of the time."
    ]
    curves = [p.auc for p in sweep], [p.one_column_auc for p in sweep]
    if len(sweep) > 1 and point.auc >= CHANCE_AUC:
        if all(max(curve) - min(curve) < FLAT_SPAN for curve in curves):
            found.append("The curve is flat: every size does as well, so the smallest was taken.")
        elif size == sweep[-1].bottleneck:
            found.append("The curve rises to the last size tried: these sensors compress little.")
    if run.recipe.network != "pca":
        pca = max((trial.point for trial in run.pca), key=lambda p: round(p.auc, 4))
        found.append(f"PCA's best is {pca.auc:.1%}, with {pca.bottleneck}.")
        if pca.auc > point.auc + FLAT_SPAN:
            found[-1] += " That is higher, so try --network pca."
    if point.labelled_auc is not None:
        found.append(
            f"On the {run.rows.marked.sum():,} rows labelled as anomalies, the "
            f"reconstruction error has an AUC of {point.labelled_auc:.3f}."
        )
    return found
