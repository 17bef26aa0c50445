"""How well scores rank the labelled rows."""

import numpy as np

THRESHOLDS = 250
LAGS, DEFAULT_WINDOW = range(3, 401), 125


def average_precision(scores, labels):
    ranked = np.sort(scores)
    at_least = len(scores) - np.searchsorted(ranked, scores[labels])
    hits = labels.sum() - np.searchsorted(np.sort(scores[labels]), scores[labels])
    return np.mean(hits / at_least)


def tolerance(signal):
    """TSB-AD's widest tolerance for a series: the lag at which its autocorrelation peaks."""
    signal = signal[:20_000] - signal[:20_000].mean()
    strength = {lag: signal[lag:] @ signal[:-lag] for lag in LAGS}
    peaks = [x for x in LAGS[1:-1] if strength[x - 1] < strength[x] > strength[x + 1]]
    best = max(peaks, key=strength.get, default=0)
    return best if 6 <= best <= 303 else DEFAULT_WINDOW


def vus_pr(scores, labels, window):
    """The volume under the precision-recall surface (Liu and Paparrizos 2024).

    For each tolerance up to `window`, rows near a labelled range count as partly faulty, and recall
    is scaled by the share of ranges that hold a flag.
    """
    ranks = np.linspace(0, len(scores) - 1, THRESHOLDS).astype(int)
    flags = scores >= np.sort(scores)[::-1][ranks, None]
    flagged, hits, rows = flags.sum(axis=1), flags[:, labels].sum(axis=1), np.arange(len(labels))
    starts, stops = np.flatnonzero(np.diff(labels, prepend=False, append=False)).reshape(-1, 2).T
    distances = np.maximum(starts[:, None] - rows, rows - stops[:, None] + 1)

    def area(width):
        reached = distances <= width // 2
        credit = np.sqrt(1 - distances * reached / max(width, 1), where=reached, out=reached * 0.0)
        near = flags @ (np.minimum(credit.sum(axis=0), 1) * ~labels)
        joins = np.r_[False, (reached[1:] & reached[:-1]).any(axis=1)]
        ranges = np.logical_or.reduceat(reached, np.flatnonzero(~joins))
        found = np.mean([flags[:, own].any(axis=1) for own in ranges], axis=0)
        recall = np.minimum((hits + near) / (labels.sum() + near / 2), 1) * found
        return np.diff(recall, prepend=0) @ ((hits + near) / flagged)

    return np.mean([area(width) for width in range(window + 1)])
