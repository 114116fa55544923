"""The dual solver. It minimises, over low <= a <= high,

    ½ aᵀKa − targetᵀa + Σ epsilon·|aᵢ| + ½ Σ ridgeᵢ·aᵢ²,

where the ridge of a negative aᵢ is multiplied by `skew`. The fitted function is f = Ka.

Each round updates the coordinate of maximum violation, then the partner of maximum joint gain. A wide kernel is
nearly constant, so pairs converge much faster than single coordinates. A row with the bounds [0, 0] is predicted
but not fitted, which is how validation rows and padding are handled.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from streamsvm._utils.compiled import allocate_aligned_zeros, compile_inlined, compile_strict, compile_vectorized
from streamsvm._utils.simd import (
    VECTOR_LANES,
    Vector,
    broadcast_scalar,
    load_vector,
    make_lane_indices,
    multiply_add,
    reduce_max,
    store_vector,
    view_as_integers,
)
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.svm.gram import Gram, compute_rows_per_call, fetch_row, fill_cache, multiply_gram, multiply_without_cache

UNBOUNDED = 1e30
_GAP_REDUCTION_PER_REFRESH = 1e-4
_ROUNDS_PER_REFRESH = 50  # for each row
_MAX_STALLS = 8
_NUMBER_MASK = 0xFFFF
_VARIATION_ROWS = 4
_MAX_SATURATION_RATIO = 1.5  # about where both starts take equally many rounds


class Dual(NamedTuple):
    target: np.ndarray
    low: np.ndarray
    high: np.ndarray
    ridge: np.ndarray
    epsilon: float
    skew: float
    residual_cap: float  # a residual counts up to this size in the gap's denominator, so outliers cannot end a solve

    @property
    def is_unbounded(self) -> bool:
        return bool(self.high.max() > UNBOUNDED**0.5)


class StoppingCriteria(NamedTuple):
    gap: float  # relative duality gap
    violation: float  # largest distance of any f(xᵢ) from where its coefficient is optimal
    rounds: int
    verify: bool  # recompute f in float64 before accepting the gap


class Solution(NamedTuple):
    alpha: np.ndarray
    fitted: np.ndarray
    gap: float
    rounds: int


class _SolverState(NamedTuple):
    alpha: np.ndarray
    base: np.ndarray  # f when last computed in float64
    change: np.ndarray  # f − base: float32 is precise enough for the correction alone
    floor: np.ndarray  # a coordinate is optimal while floor <= change <= ceiling
    ceiling: np.ndarray
    curvature: np.ndarray


def solve_dual(gram: Gram, dual: Dual, stop: StoppingCriteria, start: Solution | None = None) -> Solution:
    """Solve from zero, or from a feasible `start` whose `fitted` belongs to this Gram matrix."""
    n = len(dual.target)
    if dual.is_unbounded:  # most rows become support vectors
        fill_cache(gram)
    is_verified = start is None  # whether `base` was summed in float64
    alpha, base = _choose_start(gram, dual) if start is None else (start.alpha.copy(), start.fitted)
    change, floor, ceiling, curvature = allocate_aligned_zeros(4, n)
    state = _SolverState(alpha, base, change, floor, ceiling, curvature)
    rounds, gap, stall_count = 0, 1.0, 0
    while True:
        # Float32 limits the gap reduction per refresh; the factor 0.95 allows for its rounding error.
        target_gap = max(0.95 * stop.gap, _GAP_REDUCTION_PER_REFRESH * min(gap, 1.0))
        last_round = min(stop.rounds, rounds + _ROUNDS_PER_REFRESH * n)
        previous, previous_alpha, finished = gap, alpha.copy(), False
        while not finished and rounds < last_round:
            raise_if_cancelled()
            round_limit = min(last_round - rounds, compute_rows_per_call(gram))
            completed_rounds, gap = _run_coordinate_descent(gram, dual, state, target_gap, stop.violation, round_limit)
            rounds, finished = rounds + completed_rounds, completed_rounds < round_limit
        if stop.verify and not is_verified:
            state, is_verified = state._replace(base=multiply_gram(gram, alpha)), True
        else:
            increment = multiply_gram(gram, alpha - previous_alpha) if stop.verify else change
            state = state._replace(base=state.base + increment)
        change[:] = 0
        if stop.verify:
            gap = _compute_relative_gap(dual, state)
        stall_count += finished and gap > previous / 2
        if (finished and gap <= stop.gap) or rounds >= stop.rounds or stall_count == _MAX_STALLS:
            return Solution(alpha, state.base, gap, rounds)


def _choose_start(gram: Gram, dual: Dual) -> tuple[np.ndarray, np.ndarray]:
    """Return coefficients and their f.

    Where the bounds are small beside the residuals, most coefficients end at the bound of their residual's sign. One
    product sets them all, which coordinate descent would do two at a time. Only the kernel's variation counts, as a few
    rounds cancel its constant part.
    """
    alpha, weights = np.zeros((2, len(dual.target)))
    weights[: len(weights) // 2 : max(len(weights) // (2 * _VARIATION_ROWS), 1)] = 1
    variation = 1 - multiply_gram(gram, weights).mean() / (weights @ gram.diagonal + 1e-300)
    if _fill_best_responses(dual, gram.diagonal, alpha) * max(variation, 1e-6) <= _MAX_SATURATION_RATIO:
        return alpha, (multiply_gram if dual.is_unbounded else multiply_without_cache)(gram, alpha)
    return np.zeros(len(alpha)), np.zeros(len(alpha))


@compile_vectorized
def _fill_best_responses(dual: Dual, diagonal: np.ndarray, alpha: np.ndarray) -> float:
    """Respond to f = 0. Return how far a coefficient's range moves its own f, relative to the residuals."""
    movement = size = 0.0
    for i in range(len(alpha)):
        alpha[i] = _compute_best_response(dual, i, dual.target[i])
        width = dual.high[i] - dual.low[i]
        if width > 0 and dual.low[i] * dual.high[i] == 0:  # a classifier's coefficients may mostly stay at 0
            return UNBOUNDED
        movement += width * abs(alpha[i]) * diagonal[i]
        size += width * min(abs(dual.target[i]), dual.residual_cap)
    return movement / size if size > 0 else UNBOUNDED


@compile_vectorized
def _compute_best_response(dual: Dual, i: int, residual: float) -> float:
    """Return the optimal coefficient for this residual."""
    excess = max(residual - dual.epsilon, 0.0) + min(residual + dual.epsilon, 0.0) / dual.skew
    return min(max(excess / max(dual.ridge[i], 1e-200), dual.low[i]), dual.high[i])


@compile_vectorized
def _compute_penalty(dual: Dual, i: int, a: float) -> float:
    return dual.epsilon * abs(a) + 0.5 * dual.ridge[i] * a * a * (dual.skew if a < 0 else 1.0)


@compile_vectorized
def _compute_relative_gap(dual: Dual, state: _SolverState) -> float:
    """The duality gap over the primal objective. Summed row by row, every term is non-negative and none cancels."""
    gap = primal = 0.0
    for i in range(len(state.alpha)):
        a, fitted = state.alpha[i], state.base[i] + state.change[i]
        residual = dual.target[i] - fitted
        best = _compute_best_response(dual, i, residual)
        gap += (best - a) * residual - _compute_penalty(dual, i, best) + _compute_penalty(dual, i, a)
        capped = min(max(residual, -dual.residual_cap), dual.residual_cap)
        best = _compute_best_response(dual, i, capped)
        primal += 0.5 * a * fitted + best * capped - _compute_penalty(dual, i, best)
    return max(gap, 0.0) / max(primal, 1e-200)


@compile_vectorized
def _set_coefficient(dual: Dual, state: _SolverState, diagonal: np.ndarray, i: int, a: float) -> None:
    """Set a coefficient, and the interval of f in which it is optimal."""
    state.alpha[i] = a
    ridge = dual.ridge[i] * (dual.skew if a < 0 else 1.0)
    centre = dual.target[i] - state.base[i] - ridge * a
    state.floor[i] = -UNBOUNDED if a >= dual.high[i] else centre - (dual.epsilon if a >= 0 else -dual.epsilon)
    state.ceiling[i] = UNBOUNDED if a <= dual.low[i] else centre - (dual.epsilon if a > 0 else -dual.epsilon)
    state.curvature[i] = max(diagonal[i] + ridge, 1e-20) * (1 + 1e-6)  # so that a joint curvature stays positive


@compile_vectorized
def _get_quadratic_piece(
    dual: Dual, state: _SolverState, diagonal: np.ndarray, i: int, change: float
) -> tuple[float, float, float, float]:
    """The negative gradient of a coordinate, and the curvature and ends of the quadratic piece it moves on."""
    a, low, high = state.alpha[i], dual.low[i], dual.high[i]
    slope = max(state.floor[i] - change, 0.0) + min(state.ceiling[i] - change, 0.0)
    negative = a < 0 or (a == 0 and slope < 0)
    if dual.epsilon > 0 or dual.skew != 1.0:
        low, high = (low, min(high, 0.0)) if negative else (max(low, 0.0), high)
    return slope, max(diagonal[i] + dual.ridge[i] * (dual.skew if negative else 1.0), 1e-20), low, high


@compile_inlined
def _update_maxima(maxima: Vector, values: Vector, start: int) -> Vector:
    """Keep each lane's maximum as an integer whose low half is the vector's number, which takes two instructions."""
    return max(maxima, view_as_integers(values) & ~_NUMBER_MASK | (start // VECTOR_LANES & _NUMBER_MASK))


@compile_inlined
def _find_index_of_maximum(maxima: Vector) -> int:
    maximum = reduce_max(maxima)
    lane = reduce_max(max(maxima - maximum, -1) * VECTOR_LANES + make_lane_indices())
    return (maximum & _NUMBER_MASK) * VECTOR_LANES + lane


@compile_inlined
def _compute_violations(state: _SolverState, f: Vector, start: int) -> Vector:
    return max(load_vector(state.floor, start) - f, f - load_vector(state.ceiling, start))


@compile_strict
def _sweep_for_partner(state: _SolverState, row: np.ndarray, step: f32, coupling: f32) -> int:
    """Return the row of maximum joint gain once `step` times `row` is added. That addition is not stored."""
    maxima = broadcast_scalar(np.int32(0))
    for j in range(0, len(row), VECTOR_LANES):
        kernel = load_vector(row, j)
        violation = _compute_violations(state, multiply_add(kernel, step, load_vector(state.change, j)), j)
        joint_curvature = multiply_add(kernel * kernel, -coupling, load_vector(state.curvature, j))
        maxima = _update_maxima(maxima, violation * abs(violation / joint_curvature), j)
    return _find_index_of_maximum(maxima)


@compile_strict
def _sweep_for_max_violation(
    state: _SolverState, first: np.ndarray, first_step: f32, second: np.ndarray, second_step: f32
) -> int:
    maxima = broadcast_scalar(np.int32(0))
    for j in range(0, len(first), VECTOR_LANES):
        f = multiply_add(load_vector(first, j), first_step, load_vector(state.change, j))
        f = multiply_add(load_vector(second, j), second_step, f)
        store_vector(state.change, j, f)
        maxima = _update_maxima(maxima, _compute_violations(state, f, j), j)
    return _find_index_of_maximum(maxima)


@compile_vectorized
def _run_coordinate_descent(
    gram: Gram, dual: Dual, state: _SolverState, max_gap: float, max_violation: float, max_rounds: int
) -> tuple[int, float]:
    alpha, diagonal = state.alpha, gram.diagonal
    n = len(alpha)
    for i in range(n):
        _set_coefficient(dual, state, diagonal, i, alpha[i])
    i = _sweep_for_max_violation(state, diagonal, f32(0.0), diagonal, f32(0.0))
    rounds = next_check = 0
    while rounds < max_rounds:
        slope, curvature, low, high = _get_quadratic_piece(dual, state, diagonal, i, np.float64(state.change[i]))
        if slope == 0.0:
            break
        if rounds >= next_check and abs(slope) <= max_violation:
            if _compute_relative_gap(dual, state) <= max_gap:
                break
            next_check = rounds + 48 + rounds // 24
        rounds += 1

        slot = fetch_row(gram, i, np.int64(-1))
        row = gram.rows[slot]
        a = min(max(alpha[i] + slope / curvature, low), high)
        old, step = alpha[i], a - alpha[i]
        _set_coefficient(dual, state, diagonal, i, a)
        coupling = 1.0 / curvature if low < a < high else 0.0
        j = _sweep_for_partner(state, row, f32(step), f32(coupling))

        # Coordinate i follows j, so that it stays optimal, until either meets the end of its piece.
        slope, curvature, low_j, high_j = _get_quadratic_piece(
            dual, state, diagonal, j, state.change[j] + step * row[j]
        )
        response_ratio = 0.0 if j == i else -coupling * row[j]
        b = min(max(alpha[j] + slope / max(curvature + response_ratio * row[j], 1e-6 * curvature), low_j), high_j)
        expected = a + response_ratio * (b - alpha[j])
        clipped = min(max(expected, low), high)
        if clipped != expected:
            b = min(max(alpha[j] + (slope - row[j] * (clipped - a)) / curvature, low_j), high_j)
        step = b - alpha[j]
        _set_coefficient(dual, state, diagonal, i, clipped)
        _set_coefficient(dual, state, diagonal, j, b)
        partner = gram.rows[fetch_row(gram, j, slot)] if step != 0.0 else row
        i = _sweep_for_max_violation(state, row, f32(clipped - old), partner, f32(step))
    return rounds, _compute_relative_gap(dual, state)
