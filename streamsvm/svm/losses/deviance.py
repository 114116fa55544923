"""Half deviances of non-negative targets y, for scores f that estimate the logarithm of the mean."""

from typing import Any

import numpy as np

from streamsvm.model.links import LogLink
from streamsvm.svm.gram import Gram
from streamsvm.svm.losses.base import DualParameters, Loss, Objective
from streamsvm.svm.solver import UNBOUNDED, Solution, StoppingCriteria
from streamsvm.svm.tweedie import TweedieObjective, compute_derivatives, compute_half_deviances, solve_tweedie

_ALL_ZERO_MEAN = 1e-3  # relative to the mean of all rows: the score for zeros alone must be finite


class DevianceLoss(Loss):
    """The base of losses for a variance that is proportional to the mean to the `power`, from 1 to 2."""

    power: float
    link = LogLink()
    is_robust = False
    estimates_mean = True
    max_leaf_value = 0.4

    def __init__(self, power: float | None = None) -> None:
        self.power = self.power if power is None else power
        self.error_degree = 2 - self.power

    def __reduce__(self) -> tuple[Any, tuple]:
        return type(self), (self.power,)

    def check_target_range(self, low: float, high: float) -> None:
        if low < 0 or (low == 0 and self.power == 2):
            advice = ' For a target with zeros, use loss="tweedie" with a power below 2.' * bool(low == 0)
            expected = "above 0" if self.power == 2 else "of 0 or more"
            raise ValueError(f'loss="{self.name}" requires targets {expected}; the smallest is {low:g}.{advice}')
        if high == 0:
            raise ValueError(f'loss="{self.name}" requires at least one target above 0; all are 0.')

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        high = y if self.power == 1 else np.where(y > 0, UNBOUNDED, 0.0)
        return DualParameters(-1 if self.power == 2 else -UNBOUNDED, high)

    def minimize_objective(self, gram: Gram, objective: Objective, stop: StoppingCriteria) -> Solution:
        dual, y, offsets, costs, _ = objective
        bounds = costs * dual.low, costs * dual.high
        return solve_tweedie(gram, TweedieObjective(self.power, y, offsets, costs, *bounds), stop)

    def compute_negative_gradient(self, dual: DualParameters, y: np.ndarray, f: np.ndarray | float) -> np.ndarray:
        return compute_derivatives(self.power, y, f)[0]

    def compute_lipschitz_constant(self, level: float, epsilon: float) -> float:
        return np.inf

    def fit_best_constant(self, y: np.ndarray, weights: np.ndarray, level: float, epsilon: float) -> float:
        return float(np.log(np.average(y, weights=weights) or _ALL_ZERO_MEAN))

    def estimate_intercepts_and_spread(
        self, y: np.ndarray, weights: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """A logarithm has no unit, so the spread is 1."""
        return np.array([self.fit_best_constant(y[0], weights, 0.5, 0.0)]), 1.0

    def compute_validation_losses(self, y: np.ndarray, f: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return compute_half_deviances(self.power, y[0], f[0])


class PoissonLoss(DevianceLoss):
    """exp(f) − yf, up to a constant."""

    name = "poisson"
    power = 1.0


class GammaLoss(DevianceLoss):
    """y·exp(−f) + f, up to a constant."""

    name = "gamma"
    power = 2.0


class TweedieLoss(DevianceLoss):
    """y·exp((1 − p)f)/(p − 1) + exp((2 − p)f)/(2 − p), up to a constant."""

    name = "tweedie"
    power = 1.5
