"""Put the `auto` score's terms on one scale, and mix them."""

import math

import numpy as np
from msgspec.structs import replace

from latentwatch.batch import Floats, Mask
from latentwatch.model.graph import Columns
from latentwatch.model.manifest import Mix, Mixes, Scoring, Series, Term
from latentwatch.model.mixer import Mixer
from latentwatch_training.calibration.thresholds import STREAK_MARGIN, calibrate_by_period

Weights = dict[str, int]

# The terms of each mix, with their weights. The score is the highest of a row's mixes.
TABLE = [{"relation_total": 1, "nearest": 2}, {"relation_worst": 1, "linear_worst": 1}]
ALONE = [{"relation_total": 1, "relation_worst": 1, "linear_worst": 1}]
SPARSE = [{"relation_worst": 1, "linear_worst": 1, "shift": 1}]
STEADY = [
    {"trend_worst": 2, "trend_breadth": 2, "shift": 1, "forecast_worst": 4, "forecast_breadth": 1},
    {"jump_total": 1},
]

HIGH = 0.95  # the quantile at which a term's level is 3
MATCHED_RATE = 0.001  # all mixes have the same threshold at this false-alarm rate
MIN_POWER, MAX_POWER = 0.25, 3.0
KNEE = 1.41  # times that threshold
GROWTH = 0.55  # above the knee, a mix grows as this power of its terms, about as the first does
# A second mix only has to raise alarms, and leaves the ranking of rows to the first.
SECOND_MEDIAN, SECOND_STEEPNESS = 0.35, 0.2  # the former against the first's


def fit_scoring(
    terms: Columns, series: Series | None, periods: list[Mask]
) -> tuple[Scoring, Floats]:
    """The score, and its held-out values. Their median is about 1."""

    def landmarks(mixes: Mixes) -> Floats:
        scores = Mixer(mixes)(terms)
        calibration = calibrate_by_period(scores, periods)
        return np.log([np.median(scores), calibration.threshold(MATCHED_RATE)])

    def matched(weights: Weights, wanted: Floats, is_second: bool = False) -> Mix:
        """Scaled so that one threshold gives each mix about as many false alarms."""
        own, knee = landmarks((_mix_of(terms, weights, 1),)), KNEE * math.exp(wanted[1])
        span = np.ptp(wanted) - is_second * math.log(SECOND_MEDIAN)
        power = float(np.clip(span / np.ptp(own), MIN_POWER, MAX_POWER))
        scaled = _mix_of(terms, weights, power, math.exp(wanted[1] - power * own[1]))
        return replace(
            scaled, knee=knee, steepness=SECOND_STEEPNESS if is_second else GROWTH / power
        )

    first, *others = STEADY if series else TABLE
    main: Mixes = (_mix_of(terms, first, 1, 0.5),)
    wanted = landmarks(main) + np.log([1, STREAK_MARGIN if series else 1])  # jumps have no streaks
    main += tuple(matched(x, wanted, is_second=True) for x in others)
    if series is None:
        return Scoring(main, None), Mixer(main)(terms)
    wanted = landmarks(main[:1])
    alone, sparse = (tuple(matched(x, wanted) for x in own) for own in (ALONE, SPARSE))
    return Scoring(alone, replace(series, steady=main, sparse=sparse)), Mixer(main)(terms)


def _mix_of(terms: Columns, weights: Weights, power: float, factor: float = 1.0) -> Mix:
    rules = {}
    for name, weight in weights.items():
        median, high = np.quantile(terms[name], [0.5, HIGH]).tolist()
        unit = max(high - median, high / 10, 1e-6)
        rules[name] = Term(median, unit, power * weight / sum(weights.values()))
    return Mix(rules, factor)
