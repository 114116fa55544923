"""Prediction intervals: prediction + quantile × scale, for conformal quantiles of residual / scale.

Boosted trees estimate the logarithm of the local noise from the features, the score and the support. They cover the
supports that held-out rows had. Below those, the target's own variance is added as the support falls to 0.
"""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np

from streamsvm.model.base_model import BaseModel, make_empty_base_model
from streamsvm.model.links import LogLink, LossDescription

_ONE_SIGMA_COVERAGE = math.erf(0.5**0.5)


class IntervalModel(NamedTuple):
    """Arrays have a row for each target. Residuals are those of `compute_residual_units`."""

    noise_model: BaseModel
    residuals: np.ndarray  # held-out residuals over their scale, ascending; without columns if there are no intervals
    spreads: np.ndarray  # the typical size of a residual from the best constant
    min_support: float  # NaN in a model of format 2, which widens its intervals as in `format2_intervals`

    def find_quantiles(self, coverage: float) -> np.ndarray:
        """Return the two residuals that a new one falls between with a probability of at least `coverage`."""
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage must be a number between 0 and 1; got {coverage!r}")
        count = self._count_residuals()
        if not (rank := math.floor((count + 1) * (1 - coverage) / 2 + 1e-9)):
            raise ValueError(
                f"coverage={coverage} requires {math.ceil(2 / (1 - coverage) - 1 - 1e-9):,} held-out residuals, and "
                f"this model has {count:,}, which allow a coverage of up to {(count - 1) / (count + 1):.4f}"
            )
        return self.residuals[:, [rank - 1, count - rank]]

    def find_standard_deviations(self) -> np.ndarray:
        """Return the size that as many residuals stay within as within one standard deviation of a normal."""
        self._count_residuals()
        return np.quantile(np.abs(self.residuals), _ONE_SIGMA_COVERAGE, axis=1, keepdims=True)

    def _count_residuals(self) -> int:
        if not self.residuals.size:
            raise ValueError(
                "This model has no held-out residuals, which intervals require. It was saved by streamsvm 0.1, had too "
                "few rows, or was fitted with scaling=None and a fixed kernel, C and gamma. Fit it again."
            )
        return self.residuals.shape[1]

    def compute_noise(self, inputs: np.ndarray) -> np.ndarray:
        return LogLink().compute_means(self.noise_model.compute_scores(inputs))

    def compute_distance_scales(self, supports: np.ndarray) -> np.ndarray:
        """Return the scale that is added in quadrature where `supports` are below those of the held-out rows."""
        fractions = 1 - np.square(supports.clip(0, self.min_support) / self.min_support) if self.min_support else 0.0
        return self.spreads[:, None] * np.sqrt(fractions)


def make_empty_intervals(target_count: int) -> IntervalModel:
    return IntervalModel(make_empty_base_model(target_count), np.empty((target_count, 0)), np.zeros(target_count), 0.0)


def stack_noise_inputs(points: np.ndarray, scores: np.ndarray, supports: np.ndarray) -> np.ndarray:
    return np.column_stack([points, *scores, supports]).astype(np.float32)


def compute_residual_units(loss: LossDescription, means: np.ndarray) -> np.ndarray | float:
    """Return the standard deviation that the loss assumes, up to a constant: mean^(power / 2) for a log link."""
    return means ** (1 - 0.5 * loss.error_degree) if loss.link.is_multiplicative else 1.0
