"""Turn the terms of the `auto` score into one number."""

import numpy as np
from msgspec.structs import astuple

from latentwatch.batch import Floats
from latentwatch.model.graph import Columns
from latentwatch.model.manifest import Mixes


class Mixer:
    """Gives the highest of some mixes."""

    def __init__(self, mixes: Mixes) -> None:
        self.names = [name for own in mixes for name in own.terms]
        terms = np.array([astuple(term) for own in mixes for term in own.terms.values()])
        median, self._unit, power = terms.T[..., None]
        self._zero = median - 2 * self._unit
        owners = np.repeat(range(len(mixes)), [len(own.terms) for own in mixes])
        self._powers = power.T * (owners == np.arange(len(mixes))[:, None])
        factor, knee, self._steepness = np.array([astuple(x)[1:] for x in mixes]).T[..., None]
        self._log_factor, self._log_knee = np.log(factor), np.log(knee)

    def __call__(self, terms: Columns) -> Floats:
        levels = (np.array([terms[name] for name in self.names]) - self._zero) / self._unit
        logs = self._powers @ np.log(np.maximum(levels, 1)) + self._log_factor
        logs += (self._steepness - 1) * np.maximum(logs - self._log_knee, 0)
        scores: Floats = np.exp(logs.max(axis=0))
        return scores
