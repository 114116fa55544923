"""The conversion between a regressor's targets and their encoded values."""

from typing import NamedTuple

import numpy as np


class TargetScales(NamedTuple):
    """Each array has an entry for each target, and the methods take a column for each."""

    centres: np.ndarray
    factors: np.ndarray
    minima: np.ndarray  # of a prediction; -inf for none

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centres) * self.factors

    def decode_values(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(values / self.factors + self.centres, self.minima)


def make_identity_scales(target_count: int) -> TargetScales:
    return TargetScales(np.zeros(target_count), np.ones(target_count), np.full(target_count, -np.inf))
