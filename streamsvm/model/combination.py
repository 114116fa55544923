"""The last step of a prediction, on the link scale:

    local = f + offset_fraction·g
    near = base_weight·g + region_weight·local + log_probability_weight·log p(local) + intercepts
    score = far + gate(support)·(near − far)

f is the blend of the regions and g the base model. p is the class probability that least squares estimates. Arrays have
a row for each output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Combination(NamedTuple):
    offset_fraction: float
    base_weight: float
    region_weight: float
    log_probability_weight: float
    probability_scales: np.ndarray  # of each class: log p turns from logarithmic to linear below this
    intercepts: np.ndarray
    gate: np.ndarray  # ascending supports, and the gate's values there; without columns, the gate is 1

    @property
    def uses_regions(self) -> bool:
        return bool(self.region_weight or self.log_probability_weight)

    def compute_near_scores(self, local_scores: np.ndarray, base_scores: np.ndarray | float) -> np.ndarray:
        scores = self.region_weight * local_scores + self.base_weight * base_scores + self.intercepts[:, None]
        if self.log_probability_weight:
            scores += self.log_probability_weight * compute_log_probabilities(local_scores, self.probability_scales)
        return scores

    def compute_gate(self, supports: np.ndarray) -> np.ndarray:
        return np.interp(supports, *self.gate) if self.gate.size else np.ones(len(supports))

    def compute_gate_slopes(self, supports: np.ndarray) -> np.ndarray:
        return np.pad(np.diff(self.gate[1]) / np.diff(self.gate[0]), 1)[self.gate[0].searchsorted(supports, "right")]

    def compute_slope(self) -> float:
        """Return the derivative of the near score by a local score of 0."""
        if not self.log_probability_weight:
            return self.region_weight
        derivatives = 0.5 / np.hypot(0.5, self.probability_scales)
        derivative = derivatives.sum() if len(derivatives) == 2 else derivatives.max()
        return self.region_weight + self.log_probability_weight * float(derivative)


def make_linear_combination(output_count: int, base_weight: float, region_weight: float) -> Combination:
    return Combination(0.0, base_weight, region_weight, 0.0, np.empty(0), np.zeros(output_count), np.empty((2, 0)))


def count_outputs(class_count: int, levels: Sequence[float]) -> int:
    return len(levels) if not class_count else 1 if class_count == 2 else class_count


def compute_log_probabilities(margins: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Convert estimates of 2p − 1 to log odds, through a logarithm that is also defined for p <= 0."""
    probabilities = 0.5 + 0.5 * (np.vstack([-margins, margins]) if len(scales) == 2 else margins)
    logs = np.arcsinh(probabilities / scales[:, None]) + np.log(scales[:, None])
    return logs[1:] - logs[:1] if len(scales) == 2 else logs
