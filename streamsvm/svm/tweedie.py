"""Tweedie deviances with a log link, as a short sequence of quadratic duals for the one solver.

Each Newton step replaces the loss by its second-order expansion. The duality gap is that of the deviance itself: a
coefficient is optimal at one score u, and its row adds the loss's Bregman divergence between u and the actual score.
"""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.model.links import MAX_LOG_MEAN
from streamsvm.svm.gram import Gram, multiply_gram
from streamsvm.svm.solver import UNBOUNDED, Dual, Solution, StoppingCriteria, solve_dual

_MAX_STEPS = 100
_MAX_HALVINGS = 40
_GAP_REDUCTION_PER_STEP = 0.1
_MIN_HESSIAN = 1e-12


class TweedieObjective(NamedTuple):
    """½‖f‖² + Σ costsᵢ·½·deviance(yᵢ, exp(offsetsᵢ + f(xᵢ))), with coefficients from `low` to `high`."""

    power: float
    y: np.ndarray
    offsets: np.ndarray
    costs: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_half_deviances(power: float, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    y, scores = y.astype(np.float64), scores.astype(np.float64).clip(-MAX_LOG_MEAN, MAX_LOG_MEAN)
    log_ratios = np.log(np.where(y > 0, y, 1.0)) - scores
    # Both terms are integrals of an exponential, which expm1 keeps precise for a power near 1 or 2.
    first, second = (np.expm1(-rate * log_ratios) / rate if rate else -log_ratios for rate in (2 - power, 1 - power))
    at_zero = np.exp((2 - power) * scores) / (2 - power) if power < 2 else 0.0
    return np.where(y > 0, y ** (2 - power) * (first - second), at_zero)


def compute_derivatives(power: float, y: np.ndarray, scores: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Return the negative gradient and the second derivative of the half deviance."""
    scores = np.clip(scores, -MAX_LOG_MEAN, MAX_LOG_MEAN)
    observed, expected = y * np.exp((1 - power) * scores), np.exp((2 - power) * scores)
    return observed - expected, (power - 1) * observed + (2 - power) * expected


def solve_tweedie(gram: Gram, objective: TweedieObjective, stop: StoppingCriteria) -> Solution:
    """Minimise the objective by damped Newton steps."""
    power, y, offsets, costs, low, high = objective
    alpha, fitted = np.zeros((2, len(y)))
    primal = _compute_primal(objective, alpha, fitted)
    rounds, steps, is_verified = 0, 0, True
    while True:
        gradients, hessians = compute_derivatives(power, y, offsets + fitted)
        hessians = np.maximum(hessians, _MIN_HESSIAN)
        ridge, residuals = 1 / (np.where(costs > 0, costs, 1.0) * hessians), gradients / hessians
        violation = float((np.abs(costs * gradients - alpha) * np.minimum(ridge, gram.diagonal)).max())
        gap = _compute_absolute_gap(objective, alpha, fitted, gram.diagonal) / primal
        if (gap <= stop.gap and violation <= stop.violation) or rounds >= stop.rounds or steps == _MAX_STEPS:
            if is_verified:
                return Solution(alpha, fitted, gap, rounds)
            fitted, is_verified = multiply_gram(gram, alpha), True
            primal = _compute_primal(objective, alpha, fitted)
            continue
        tolerance = primal * max(_GAP_REDUCTION_PER_STEP * min(gap, 1.0), 0.5 * min(stop.gap, gap))
        quadratic_primal = max(0.5 * (alpha @ fitted + costs @ (gradients * residuals)), 1e-200)
        max_violation = max(0.5 * stop.violation, 0.1 * violation) if gap <= 10 * stop.gap else UNBOUNDED
        inner_stop = StoppingCriteria(tolerance / quadratic_primal, max_violation, stop.rounds - rounds, False)
        dual = Dual(fitted + residuals, low, high, ridge, 0.0, 1.0, UNBOUNDED)
        new_alpha, new_fitted, _, new_rounds = solve_dual(gram, dual, inner_stop, Solution(alpha, fitted, gap, 0))
        for _ in range(_MAX_HALVINGS):  # an inexact step may raise the primal by its own tolerance
            if _compute_primal(objective, new_alpha, new_fitted) <= (1 + 1e-7) * primal + tolerance:
                break
            new_alpha, new_fitted = 0.5 * (alpha + new_alpha), 0.5 * (fitted + new_fitted)
        alpha, fitted, primal = new_alpha, new_fitted, _compute_primal(objective, new_alpha, new_fitted)
        rounds, steps, is_verified = rounds + new_rounds, steps + 1, not stop.verify


def _compute_primal(objective: TweedieObjective, alpha: np.ndarray, fitted: np.ndarray) -> float:
    losses = compute_half_deviances(objective.power, objective.y, objective.offsets + fitted)
    # The floor is the rounding error of a perfect fit.
    return float(max(0.5 * alpha @ fitted + objective.costs @ losses, 1e-12 * objective.costs.sum(), 1e-200))


def _compute_absolute_gap(
    objective: TweedieObjective, alpha: np.ndarray, fitted: np.ndarray, diagonal: np.ndarray
) -> float:
    """Bound the gap to the dual point β = −cost·L'(u), which is feasible however roughly u is found."""
    rows = objective.costs > 0
    power, y, costs, scores = objective.power, objective.y[rows], objective.costs[rows], fitted + objective.offsets
    scores, implied = scores[rows], scores[rows]
    _invert_gradients(power, y, alpha[rows] / costs, implied)
    slopes = compute_derivatives(power, y, implied)[0]
    divergences = compute_half_deviances(power, y, scores) - compute_half_deviances(power, y, implied)
    divergences += slopes * (scores - implied)
    distance_bound = np.abs(alpha[rows] - costs * slopes) @ np.sqrt(diagonal[rows])  # of ‖f − Kβ‖
    return max(float(costs @ divergences + 0.5 * distance_bound**2), 0.0)


@compile_strict
def _invert_gradients(power: float, y: np.ndarray, slopes: np.ndarray, scores: np.ndarray) -> None:
    """Move each score to where the negative gradient equals its entry of `slopes`."""
    for i in range(len(y)):
        score = min(max(scores[i], -MAX_LOG_MEAN), MAX_LOG_MEAN)
        for _ in range(_MAX_STEPS):
            observed, expected = y[i] * np.exp((1 - power) * score), np.exp((2 - power) * score)
            step = (observed - expected - slopes[i]) / max((power - 1) * observed + (2 - power) * expected, 1e-300)
            previous, score = score, min(max(score + min(max(step, -1.0), 1.0), -MAX_LOG_MEAN), MAX_LOG_MEAN)
            if abs(score - previous) < 1e-7:
                break
        scores[i] = score
