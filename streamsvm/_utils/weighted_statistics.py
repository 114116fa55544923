"""Statistics under which a weight of k equals k duplicate rows."""

import math
from collections.abc import Sequence

import numpy as np


def compute_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: Sequence[float] | np.ndarray
) -> np.ndarray:
    """The smallest values at which the cumulative weight reaches each level."""
    if not np.count_nonzero(weights != weights[0]):  # sorting values is several times as fast as sorting their indices
        return np.sort(values).take([math.ceil(level * len(values) * (1 - 1e-12)) - 1 for level in levels])
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order], dtype=np.float64)
    return values[order[np.searchsorted(cumulative, np.multiply(levels, cumulative[-1] * (1 - 1e-12)))]]
