"""The logistic losses, as a short sequence of quadratic duals for the one solver.

Both losses have one form. A coefficient lies a fraction p of the way through its box, and is optimal where
p = sigmoid(z), with z = target − f. The dual is ½ aᵀKa − targetᵀa − Σ widthᵢ·entropy(pᵢ).

Each step replaces the sigmoid by its secant between the z that a row has and the z that its coefficient implies.
Near the optimum that is Newton's tangent. Far from it the secant, unlike the tangent, is not flat.
"""

from typing import NamedTuple

import numpy as np

from streamsvm.svm.gram import Gram, multiply_gram
from streamsvm.svm.solver import UNBOUNDED, Dual, Solution, StoppingCriteria, solve_dual

_MAX_STEPS = 60
_MAX_HALVINGS = 6
_NEGLIGIBLE_FRACTION = 1e-15
_GAP_REDUCTION_PER_STEP = 0.1
_SATURATION_THRESHOLD = 30.0  # beyond this z, a coefficient belongs at its bound
_MAX_SECANT_EXTENSION = 2.0  # a coefficient at its bound implies an infinite z, so its secant is truncated
_MIN_SLOPE = 1e-11  # of a secant: float64 still resolves z beside its inverse


class _EntropicDual(NamedTuple):
    target: np.ndarray
    low: np.ndarray
    high: np.ndarray
    width: np.ndarray
    divisor: np.ndarray  # the width, and 1 for a row of cost 0
    loss_shift: float  # subtracted so that a perfect fit has loss 0
    residual_cap: float


class _Iterate(NamedTuple):
    """A feasible solution with the derived values that each step needs."""

    alpha: np.ndarray
    fitted: np.ndarray
    fraction: np.ndarray
    log_odds: np.ndarray
    half_norm: float
    entropy: float


def solve_logistic(
    gram: Gram,
    target: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    loss_shift: float,
    residual_cap: float,
    stop: StoppingCriteria,
) -> Solution:
    """Minimise the entropic dual over low <= a <= high by damped Newton steps."""
    dual = _EntropicDual(target, low, high, high - low, np.where(high > low, high - low, 1.0), loss_shift, residual_cap)
    # A row that is fitted from the start has the largest curvature, so the influence function needs it in the support.
    initial = _NEGLIGIBLE_FRACTION * np.minimum(high, -low), np.zeros(len(target))
    iterate = _build_iterate(dual, *initial)
    rounds, steps, is_verified = 0, 0, True
    while True:
        gap, primal, expected = _compute_gap(dual, iterate)
        secant_dual, violation = _build_secant_dual(dual, iterate, expected, gram.diagonal)
        if (gap <= stop.gap and violation <= stop.violation) or rounds >= stop.rounds or steps == _MAX_STEPS:
            if is_verified:
                return Solution(iterate.alpha, iterate.fitted, gap, rounds)
            iterate, is_verified = _build_iterate(dual, iterate.alpha, multiply_gram(gram, iterate.alpha)), True
            continue
        # With no residuals counted, the solver's gap is relative to ½‖f‖² alone.
        target_gap = max(_GAP_REDUCTION_PER_STEP * min(gap, 1.0), 0.7 * min(stop.gap, gap))
        target_gap *= primal / iterate.half_norm if iterate.half_norm > 0 else 3.0
        max_violation = max(0.5 * stop.violation, 0.1 * violation) if gap <= 10 * stop.gap else UNBOUNDED
        inner_stop = StoppingCriteria(target_gap, max_violation, stop.rounds - rounds, False)
        proposal = solve_dual(gram, secant_dual, inner_stop, Solution(iterate.alpha, iterate.fitted, gap, 0))
        iterate = _backtrack_step(dual, iterate, proposal, slack=1e-7 * primal)
        rounds, steps, is_verified = rounds + proposal.rounds, steps + 1, not stop.verify


def _build_iterate(dual: _EntropicDual, alpha: np.ndarray, fitted: np.ndarray) -> _Iterate:
    fraction = np.clip((alpha - dual.low) / dual.divisor, 1e-15, 1 - 1e-15)
    log_complement = np.log(1 - fraction)
    log_odds = np.log(fraction) - log_complement
    return _Iterate(
        alpha, fitted, fraction, log_odds, 0.5 * alpha @ fitted, -dual.width @ (fraction * log_odds + log_complement)
    )


def _compute_gap(dual: _EntropicDual, iterate: _Iterate) -> tuple[float, float, np.ndarray]:
    """The relative gap, the primal objective with residuals capped, and sigmoid(z)."""
    z = dual.target - iterate.fitted
    size = np.abs(z)
    decay = np.exp(-np.minimum(size, _SATURATION_THRESHOLD))
    active_bound, softplus = np.where(z > 0, dual.high, dual.low), np.log1p(decay)
    gap = (active_bound - iterate.alpha) @ z + dual.width @ softplus - iterate.entropy
    capped = np.minimum(size, dual.residual_cap)
    softplus = np.maximum(softplus, np.log1p(np.exp(-min(dual.residual_cap, _SATURATION_THRESHOLD))))
    primal = max(iterate.half_norm + np.abs(active_bound) @ capped + dual.width @ softplus - dual.loss_shift, 1e-200)
    return max(gap, 0.0) / primal, primal, np.where(z > 0, 1.0, decay) / (1 + decay)


def _build_secant_dual(
    dual: _EntropicDual, iterate: _Iterate, expected: np.ndarray, diagonal: np.ndarray
) -> tuple[Dual, float]:
    """Return the quadratic dual, and the maximum change in f from one coordinate step."""
    z = dual.target - iterate.fitted
    z_difference = z - np.clip(
        iterate.log_odds, np.minimum(z, 0) - _MAX_SECANT_EXTENSION, np.maximum(z, 0) + _MAX_SECANT_EXTENSION
    )
    is_close = np.abs(z_difference) < 1e-3
    slope = np.where(
        is_close, expected * (1 - expected), (expected - iterate.fraction) / np.where(is_close, 1.0, z_difference)
    )
    ridge = 1 / (dual.divisor * np.maximum(slope, _MIN_SLOPE))
    changes = np.minimum(np.abs(z_difference), dual.width * np.abs(expected - iterate.fraction) * diagonal)
    return Dual(
        iterate.fitted + z_difference + ridge * iterate.alpha, dual.low, dual.high, ridge, 0.0, 1.0, 0.0
    ), changes.max()


def _backtrack_step(dual: _EntropicDual, old: _Iterate, proposal: Solution, slack: float) -> _Iterate:
    """Halve a step until it lowers the dual."""
    new = _build_iterate(dual, proposal.alpha, proposal.fitted)
    for _ in range(_MAX_HALVINGS):
        if new.half_norm - old.half_norm - (new.alpha - old.alpha) @ dual.target <= new.entropy - old.entropy + slack:
            break
        new = _build_iterate(dual, 0.5 * (old.alpha + new.alpha), 0.5 * (old.fitted + new.fitted))
    return new
