"""The scales of a regressor's several targets."""

from typing import NamedTuple

import numpy as np


class TargetScales(NamedTuple):
    """Each array has an entry for each target, and is empty for a model of one target."""

    centres: np.ndarray
    factors: np.ndarray
    minima: np.ndarray  # of a prediction; -inf for none

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centres) * self.factors

    def decode_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.maximum(scores / self.factors + self.centres, self.minima)

    def remove_violated_minima(self, smallest_targets: np.ndarray) -> TargetScales:
        return self._replace(minima=np.where(smallest_targets >= self.minima, self.minima, -np.inf))


NO_TARGET_SCALES = TargetScales(np.empty(0), np.empty(0), np.empty(0))
