"""The last step of a prediction: link(prediction) = a·f + b·log p(f) + g + c.

f is the blend of the regions, g the base model, and p(f) the class probability that least squares estimates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Combination(NamedTuple):
    region_weight: float
    log_probability_weight: float
    probability_scales: np.ndarray  # of each class: log p(f) turns from logarithmic to linear below this
    intercepts: np.ndarray

    def combine_scores(self, region_scores: np.ndarray, base_scores: np.ndarray | float) -> np.ndarray:
        scores = self.region_weight * region_scores + base_scores + self.intercepts
        if self.log_probability_weight:
            scores += self.log_probability_weight * compute_log_probabilities(region_scores, self.probability_scales)
        return scores

    def compute_slope(self) -> float:
        """Return the derivative by a region score of 0."""
        if not self.log_probability_weight:
            return self.region_weight
        derivatives = 0.5 / np.hypot(0.5, self.probability_scales)
        derivative = derivatives.sum() if len(derivatives) == 2 else derivatives.max()
        return self.region_weight + self.log_probability_weight * float(derivative)


def count_outputs(class_count: int, levels: Sequence[float]) -> int:
    return len(levels) if not class_count else 1 if class_count == 2 else class_count


def compute_log_probabilities(margins: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Convert estimates of 2p − 1 to log odds, through a logarithm that is also defined for p <= 0."""
    probabilities = 0.5 + 0.5 * (np.hstack([-margins, margins]) if len(scales) == 2 else margins)
    logs = np.arcsinh(probabilities / scales) + np.log(scales)
    return logs[:, 1:] - logs[:, :1] if len(scales) == 2 else logs
