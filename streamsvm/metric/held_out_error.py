"""The error of a small region at its held-out rows, the anchors, and its gradients.

With A = K + diag(ridges) on the training rows, α = A⁻¹t, and r the anchors' residuals, let u be r on the anchors and
−A⁻¹K·r on the training rows. The gradient of Σr² is then 2u by the targets, and −2·u·αᵀ by the kernel matrix.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from streamsvm._utils.compiled import allocate_aligned_zeros, compile_strict, compile_vectorized
from streamsvm._utils.exponential import compute_exp_negative
from streamsvm._utils.simd import (
    VECTOR_LANES,
    broadcast_scalar,
    compute_sqrt,
    load_vector,
    multiply_add,
    reduce_sum,
    store_vector,
)
from streamsvm.model.kernels import HYPERBOLIC, Kernel, compute_kernel_values, compute_squared_distances
from streamsvm.model.region_evaluation import multiply_vectors
from streamsvm.svm.cholesky import count_factor_rows, factorize_panels, fill_panels, solve_factorized
from streamsvm.svm.least_squares import PADDING_RIDGE

MIN_RIDGE = 2e-5  # keeps A positive definite in float32


class Neighborhood(NamedTuple):
    """The training rows come first, then the anchors."""

    coordinates: np.ndarray  # (rows, dimensions)
    targets: np.ndarray  # (rows, responses)
    weights: np.ndarray
    robust_weights: np.ndarray  # the first of the iteratively reweighted solves multiplies the weights by these
    training_count: int


class Workspace(NamedTuple):
    """Arrays with an axis of the padded rows."""

    points: np.ndarray
    columns: np.ndarray
    factor: np.ndarray
    slopes: np.ndarray  # (rows, lanes): one panel of the gradient by the squared distances
    alpha: np.ndarray
    adjoint: np.ndarray  # u
    gradients: np.ndarray  # by `columns`
    weights: np.ndarray
    ridges: np.ndarray
    kernel_row: np.ndarray
    means: np.ndarray  # of each response


def allocate_workspace(row_count: int, dimension_count: int, response_count: int) -> Workspace:
    n = -(-row_count // VECTOR_LANES) * VECTOR_LANES
    shapes = [(n, dimension_count), (dimension_count, n), (count_factor_rows(n), VECTOR_LANES), (n, VECTOR_LANES)]
    shapes += [(response_count, n), (response_count, n), (dimension_count, n)]
    return Workspace(*(allocate_aligned_zeros(*shape) for shape in [*shapes, (n,), (n,), (n,), (response_count,)]))


@compile_vectorized
def _solve_training_rows(batch: Neighborhood, kernel: Kernel, ridge: float, space: Workspace) -> None:
    count, weights = batch.training_count, space.weights
    padded_count, total_weight = -(-count // VECTOR_LANES) * VECTOR_LANES, f32(0.0)
    for i in range(len(space.ridges)):
        space.ridges[i] = min(ridge / weights[i] + MIN_RIDGE, PADDING_RIDGE) if i < count else PADDING_RIDGE
        total_weight += weights[i] if i < count else f32(0.0)
    fill_panels(kernel, space.columns, space.points[:padded_count], space.factor)
    factorize_panels(space.ridges[:padded_count], space.factor)
    for response in range(len(space.alpha)):
        alpha, mean = space.alpha[response], f32(0.0)
        for i in range(count):
            mean += weights[i] * batch.targets[i, response] / total_weight
        for i in range(len(alpha)):
            alpha[i] = batch.targets[i, response] - mean if i < count else f32(0.0)
        solve_factorized(space.factor, alpha[:padded_count])
        space.means[response] = mean
        for i in range(count, padded_count):
            alpha[i] = 0.0


@compile_vectorized
def predict_anchors(
    batch: Neighborhood, ridge: float, smoothing: float, limit: float, space: Workspace, residuals: np.ndarray
) -> None:
    """Fill the anchors' rows of `residuals`, and u before its solve. A `limit` above 0 selects the Huber loss."""
    (row_count, dimension_count), count = batch.coordinates.shape, batch.training_count
    kernel, padded_count = Kernel(HYPERBOLIC, smoothing, int(np.int64(3))), -(-count // VECTOR_LANES) * VECTOR_LANES
    for i in range(row_count):
        space.weights[i] = batch.weights[i] * batch.robust_weights[i]
        for k in range(dimension_count):
            space.points[i, k] = space.columns[k, i] = batch.coordinates[i, k] - batch.coordinates[0, k]
    for iteration in range(2 if limit > 0 else 1):
        for i in range(count * iteration):
            space.weights[i] = batch.weights[i] * limit / max(abs(space.alpha[0, i] * space.ridges[i]), limit)
        _solve_training_rows(batch, kernel, ridge, space)
    for response in range(len(space.alpha)):
        for i in range(len(space.ridges)):
            space.adjoint[response, i] = 0.0
    row = space.kernel_row[:padded_count]
    for i in range(count, row_count):
        for start in range(0, padded_count, VECTOR_LANES):
            store_vector(
                row, start, compute_kernel_values(kernel, space.columns, len(space.ridges), start, space.points[i])
            )
        for response in range(len(space.alpha)):
            adjoint, prediction = space.adjoint[response], multiply_vectors(row, space.alpha[response])
            residual = residuals[i, response] = batch.targets[i, response] - space.means[response] - prediction
            slope = f32(batch.weights[i] * (min(max(residual, -limit), limit) if limit > 0 else residual))
            for j in range(count):
                adjoint[j] -= slope * row[j]
            adjoint[i] = slope


@compile_vectorized
def differentiate_error(
    batch: Neighborhood, smoothing: float, space: Workspace, by_coordinates: np.ndarray, by_targets: np.ndarray
) -> tuple[float, float]:
    """Follow `predict_anchors`. Fill the gradients, and return those by the log ridge and the log smoothing."""
    (row_count, dimension_count), count = batch.coordinates.shape, batch.training_count
    padded_count, by_ridge, total_weight = -(-count // VECTOR_LANES) * VECTOR_LANES, 0.0, f32(0.0)
    for i in range(count):
        total_weight += space.weights[i]
    for response in range(len(space.alpha)):
        adjoint, solved, total = space.adjoint[response], space.kernel_row[:padded_count], f32(0.0)
        for i in range(padded_count):
            solved[i] = adjoint[i] if i < count else f32(0.0)
        solve_factorized(space.factor, solved)
        for i in range(count):
            adjoint[i] = solved[i]
            by_ridge -= 2 * solved[i] * (space.ridges[i] - MIN_RIDGE) * space.alpha[response, i]
        for i in range(row_count):
            total += adjoint[i]
        for i in range(row_count):  # the mean of the training rows is the intercept
            by_targets[i, response] = 2 * (adjoint[i] - (total * space.weights[i] / total_weight if i < count else 0.0))
    by_smoothing = _differentiate_kernel(row_count, f32(smoothing), space)
    for i in range(row_count):
        for k in range(dimension_count):
            by_coordinates[i, k] = space.gradients[k, i]
    return by_ridge, by_smoothing * smoothing


@compile_strict
def _differentiate_kernel(row_count: int, smoothing: f32, space: Workspace) -> float:
    """The kernel is exp(c − ρ), with ρ = √(distance² + c²). Fill the gradients by the points; return that by c."""
    columns, alpha, adjoint, by_smoothing = space.columns, space.alpha, space.adjoint, broadcast_scalar(f32(0.0))
    for start in range(0, row_count, VECTOR_LANES):
        total = broadcast_scalar(f32(0.0))
        for i in range(row_count):
            factor = broadcast_scalar(f32(0.0))
            for response in range(len(alpha)):
                factor = multiply_add(load_vector(alpha[response], start), adjoint[response, i], factor)
                factor = multiply_add(load_vector(adjoint[response], start), alpha[response, i], factor)
            radius = compute_sqrt(
                compute_squared_distances(columns, columns.shape[1], start, space.points[i]) + smoothing**2
            )
            values = compute_exp_negative(radius - smoothing) * factor
            slopes = values / radius
            by_smoothing, total = by_smoothing + multiply_add(slopes, smoothing, values * -1.0), total + slopes
            store_vector(space.slopes[i], 0, slopes)
        for first in range(0, len(columns), 2):  # two dimensions share each load
            second = min(first + 1, len(columns) - 1)
            first_sum = load_vector(columns[first], start) * total * -1.0
            second_sum = load_vector(columns[second], start) * total * -1.0
            for i in range(row_count):
                slopes = load_vector(space.slopes[i], 0)
                first_sum = multiply_add(slopes, columns[first, i], first_sum)
                second_sum = multiply_add(slopes, columns[second, i], second_sum)
            store_vector(space.gradients[first], start, first_sum * -2.0)
            store_vector(space.gradients[second], start, second_sum * -2.0)
    return reduce_sum(by_smoothing)
