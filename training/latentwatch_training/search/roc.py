"""The ROC curve of two sets of scores, and the area under it."""

import numpy as np

from latentwatch.batch import Floats


def auc(normal: Floats, faulty: Floats) -> float:
    """The chance that a faulty row scores above a normal one. A tie counts a half."""
    normal = np.sort(normal)
    beaten = np.searchsorted(normal, faulty, "left") + np.searchsorted(normal, faulty, "right")
    return float(beaten.mean() / (2 * len(normal)))


def curve(normal: Floats, faulty: Floats, points: int = 200) -> tuple[Floats, Floats]:
    """False-alarm and detection rates, with the points closest where false alarms are rare."""
    thresholds = np.quantile(normal, 1 - np.linspace(0, 1, points) ** 2, method="higher")
    false_alarms, detected = (
        np.append(1 - np.searchsorted(np.sort(scores), thresholds, "right") / len(scores), 1)
        for scores in (normal, faulty)
    )
    return false_alarms, detected
