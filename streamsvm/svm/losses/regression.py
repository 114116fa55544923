"""Losses of the residual r = y − f."""

import math

import numpy as np

from streamsvm.svm.gram import Gram
from streamsvm.svm.logistic import solve_logistic
from streamsvm.svm.losses.base import DualParameters, Loss, Objective, SmoothLoss
from streamsvm.svm.solver import UNBOUNDED, Solution, StoppingCriteria

_DENSITY_AT_MEDIAN = 0.3  # times the median size of the noise: 0.27 for a normal and 0.32 for a Cauchy


class EpsilonInsensitiveLoss(Loss):
    """max(|r| − ε, 0)."""

    name = "epsilon_insensitive"
    epsilon_fraction = 0.1

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(-1, 1, epsilon=epsilon)

    def estimate_curvature(self, noise: float) -> float:
        return 2 * _DENSITY_AT_MEDIAN / noise


class PinballLoss(Loss):
    """max(τr, (τ − 1)r)."""

    name = "pinball"
    has_level = True

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(level - 1, level)

    def estimate_curvature(self, noise: float) -> float:
        return _DENSITY_AT_MEDIAN / noise


class HuberLoss(Loss):
    """r²/2 for |r| <= ε, else ε(|r| − ε/2)."""

    name = "huber"
    epsilon_fraction = link_smoothing = 2.0
    requires_positive_epsilon = True
    curvature = 1.0

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(-epsilon, epsilon, 1.0)


class LogisticRegressionLoss(SmoothLoss):
    """2·log(cosh(r/2))."""

    name = "logistic"
    link_smoothing = 2.0
    curvature = 0.5

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(-1, 1)

    def minimize_objective(self, gram: Gram, objective: Objective, stop: StoppingCriteria) -> Solution:
        dual, y, offsets, costs, residual_cap = objective
        low, high, loss_shift = costs * dual.low, costs * dual.high, np.log(4) * costs.sum()
        return solve_logistic(gram, y - offsets, low, high, loss_shift, residual_cap, stop)

    def compute_negative_gradient(self, dual: DualParameters, y: np.ndarray, f: np.ndarray | float) -> np.ndarray:
        return np.tanh(0.5 * (y - f))

    def compute_hessian(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return 0.5 * (1 - np.tanh(0.5 * (y - f)) ** 2)


class QuadraticLoss(Loss):
    """The base of losses that grow as r², and so estimate a mean or an expectile."""

    error_degree = 2
    is_robust = False

    def compute_lipschitz_constant(self, level: float, epsilon: float) -> float:
        return np.inf

    def estimate_intercepts_and_spread(
        self, y: np.ndarray, weights: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, float]:
        means = y @ (fractions := weights / weights.sum(dtype=np.float64))
        return means, math.sqrt((np.square(y - means[:, None]) @ fractions).sum() / len(y))


class SquaredErrorLoss(QuadraticLoss):
    """r²."""

    name = "squared_error"
    is_least_squares = estimates_mean = True

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(-UNBOUNDED, UNBOUNDED, 0.5)

    def fit_best_constant(self, y: np.ndarray, weights: np.ndarray, level: float, epsilon: float) -> float:
        return float(np.average(y, weights=weights))


class ExpectileLoss(QuadraticLoss):
    """τr² for r >= 0, else (1 − τ)r²."""

    name = "expectile"
    curvature = 1.0
    has_level = True

    def build_dual_parameters(self, y: np.ndarray, level: float, epsilon: float) -> DualParameters:
        return DualParameters(-UNBOUNDED, UNBOUNDED, 0.5 / level, skew=level / (1 - level))
