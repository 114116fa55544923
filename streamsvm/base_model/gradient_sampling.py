"""The rows and gradients from which one tree chooses its splits. Its leaf values come from all rows and outputs.

Rows are drawn with probabilities that follow the size of their derivatives, and are weighted by the inverse (Ibragimov
and Gusev, 2019). The sample is as small as a fixed added variance allows, so well-fitted rows cost little. Many outputs
are projected onto a few random directions (Iosipoi and Vakhrushev, 2022).
"""

import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_strict, compile_vectorized
from streamsvm._utils.simd import load_values, multiply_add, store_vector

MAX_GRADIENT_CHANNELS = 7
_HESSIAN_SIZE = 0.2  # how much a row's hessian counts, beside its gradient
_STATISTICS_ROWS = 4096
_BISECTION_STEPS = 10


def count_channels(output_count: int) -> int:
    """Return the width of a row of derivatives, which one vector instruction adds."""
    return 2 if output_count == 1 else 1 + MAX_GRADIENT_CHANNELS


@compile_vectorized
def measure_rows(
    gradients: np.ndarray, hessians: np.ndarray, is_held_out: np.ndarray, factors: np.ndarray, sizes: np.ndarray
) -> tuple[float, float]:
    """Scale each output's gradient to its hessian by `factors`, and fill `sizes` with each row's size and hessian.

    Return the sums of the squared, scaled gradients and of the hessians.
    """
    squares, row_hessians = sizes[0], sizes[1]
    total_squares = total_hessian = hessian_squares = 0.0
    for row in range(len(squares)):
        squares[row] = row_hessians[row] = 0.0
    for output in range(len(gradients)):
        total = f32(0.0)
        for row in range(len(squares)):
            hessian = f32(0.0) if is_held_out[row] else hessians[output, row]
            total, row_hessians[row] = total + hessian, row_hessians[row] + hessian
        factors[output], total_hessian = total, total_hessian + np.float64(total)
    for output in range(len(gradients)):
        factors[output] = np.sqrt(total_hessian / max(factors[output], 1e-6 * total_hessian, 1e-30))
        factor = factors[output]
        for row in range(len(squares)):
            squares[row] += f32(0.0) if is_held_out[row] else (factor * gradients[output, row]) ** 2
    for row in range(len(squares)):
        total_squares, hessian_squares = (
            total_squares + squares[row],
            hessian_squares + np.float64(row_hessians[row]) ** 2,
        )
    ratio = f32(np.sqrt(_HESSIAN_SIZE * total_squares / max(hessian_squares, 1e-300)))
    for row in range(len(squares)):
        squares[row] = np.sqrt(squares[row] + (ratio * row_hessians[row]) ** 2)
    return total_squares, total_hessian


@compile_vectorized
def _find_sampling_threshold(sizes: np.ndarray, added_variance: float, scratch: np.ndarray) -> float:
    """Return the size from which a row is always drawn. A smaller row adds size · (that − size) to the variance."""
    stride = len(sizes) // _STATISTICS_ROWS + 1
    sample, total = scratch[: len(sizes) // stride], 0.0
    for index in range(len(sample)):
        sample[index] = sizes[index * stride]
    for size in sizes:
        total += size
    budget = added_variance * (1 + _HESSIAN_SIZE)
    low = budget / max(total, 1e-30)
    high = 64 * low
    for _ in range(_BISECTION_STEPS):
        middle, variance = f32(np.sqrt(low * high)), f32(0.0)
        for index in range(len(sample)):
            variance += sample[index] * max(middle - sample[index], f32(0.0))
        low, high = (float(middle), high) if variance * stride < budget else (low, float(middle))
    return low


@compile_strict
def draw_rows(sizes: np.ndarray, added_variance: float, uniforms: np.ndarray, indices: np.ndarray) -> tuple[int, f32]:
    """Fill the start of `indices` with the drawn rows. Return their count, and the size from which all are drawn."""
    count, threshold = 0, f32(_find_sampling_threshold(sizes[0], added_variance, sizes[2]))
    for row in range(sizes.shape[1]):
        indices[u64(count)] = row
        count += uniforms[row] * threshold < sizes[0, row]
    return count, threshold


@compile_strict
def fill_channels(
    gradients: np.ndarray,
    sizes: np.ndarray,
    threshold: float,
    directions: np.ndarray,
    channels: tuple[int, ...],
    indices: np.ndarray,
    derivatives: np.ndarray,
) -> None:
    """Weight each drawn row's derivatives. Row 0 of `directions` maps the hessian to channels, then each output's."""
    for row in indices:
        total = load_values(directions, 0, channels) * sizes[1, row]
        for output in range(len(gradients)):
            total = multiply_add(load_values(directions[output + 1], 0, channels), gradients[output, row], total)
        store_vector(derivatives[row], 0, total * max(f32(threshold) / sizes[0, row], f32(1.0)))
