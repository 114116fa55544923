"""The squared error, whose dual is the linear system (K + diag(ridges))·α = target, solved directly.

All outputs share one factorisation. The number types are the narrowest with which the duality gap is within `tol`.
"""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.simd import VECTOR_LANES
from streamsvm.model.kernels import Kernel, compute_kernel_diagonal
from streamsvm.model.packing import Quantization
from streamsvm.svm.cholesky import count_factor_rows, factorize_panels, fill_panels, multiply_panels, solve_factorized
from streamsvm.svm.gram import KernelCache

MAX_DIRECT_ROWS = 3072  # a larger factor outgrows the smallest memory budget
PADDING_RIDGE = 1e20
_MIN_SINGLE_RIDGE = 1e-4  # below it, float32 seldom reaches the gap
_MIN_DOUBLE_RIDGE = 2.0**-46  # relative to the diagonal: below it, rounding can make the matrix indefinite
_INT16, _FLOAT32, _FLOAT64 = map(np.dtype, ("<i2", "<f4", "<f8"))


class DirectSolution(NamedTuple):
    alpha: np.ndarray  # (outputs, padded rows)
    fitted: np.ndarray
    gap: float
    quantization: Quantization


def count_direct_bytes(row_count: int) -> int:
    """Return the memory of a float64 solve: the kernel matrix and its factor."""
    return 8 * min(row_count + 2 * VECTOR_LANES, MAX_DIRECT_ROWS + VECTOR_LANES) ** 2


def estimate_direct_work(row_count: int) -> float:
    """In kernel entries, as measured: the factorisation overtakes the kernel at a few hundred rows."""
    return row_count**2 * (1 + row_count / 400)


def solve_least_squares(
    kernel: Kernel,
    points: np.ndarray,
    targets: np.ndarray,
    ridges: np.ndarray,
    tol: float,
    cache: KernelCache,
    requires_float64: bool,
) -> DirectSolution:
    """`points` is (padded rows, dimensions), and the padding has ridges of `PADDING_RIDGE`."""
    if not requires_float64 and ridges[0] >= _MIN_SINGLE_RIDGE:
        panels, alpha = _solve_system(kernel, points, targets, ridges, cache)
        step = float(np.float32(np.abs(alpha).max() / np.iinfo(_INT16).max))
        candidates = (np.rint(alpha / step) * step, Quantization(_INT16, step)), (alpha, Quantization(_FLOAT32))
        for rounded, quantization in candidates if step > 0 else ():
            if (solution := _verify_solution(panels, targets, ridges, rounded, quantization)).gap <= tol:
                return solution
    points = points.astype(np.float64)
    ridges = np.maximum(ridges, _MIN_DOUBLE_RIDGE * compute_kernel_diagonal(kernel, points).max())
    panels, alpha = _solve_system(kernel, points, targets, ridges, cache)
    return _verify_solution(panels, targets, ridges, alpha, Quantization(_FLOAT64))


def _solve_system(
    kernel: Kernel, points: np.ndarray, targets: np.ndarray, ridges: np.ndarray, cache: KernelCache
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel matrix, and the coefficients in float64."""
    length = count_factor_rows(len(points))
    entries = cache.reserve_entries(2 * length * VECTOR_LANES * points.itemsize // 4)
    (panels, factor), alpha = entries.view(points.dtype).reshape(2, length, VECTOR_LANES), targets.astype(points.dtype)
    fill_panels(kernel, points.T.copy(), points, panels)
    factor[:] = panels
    factorize_panels(ridges.astype(points.dtype), factor)
    for values in alpha:
        solve_factorized(factor, values)
    return panels, alpha.astype(np.float64)


def _verify_solution(
    panels: np.ndarray, targets: np.ndarray, ridges: np.ndarray, alpha: np.ndarray, quantization: Quantization
) -> DirectSolution:
    fitted = np.empty_like(alpha)
    for values, out in zip(alpha, fitted, strict=True):
        multiply_panels(panels, values, out)
    return DirectSolution(alpha, fitted, _compute_relative_gap(targets, ridges, alpha, fitted), quantization)


@compile_strict
def _compute_relative_gap(targets: np.ndarray, ridges: np.ndarray, alpha: np.ndarray, fitted: np.ndarray) -> float:
    """Return the duality gap over the primal objective, of all outputs together."""
    gap = primal = 0.0
    for output in range(len(alpha)):
        for i in range(len(ridges)):
            if ridges[i] < PADDING_RIDGE:
                residual = targets[output, i] - fitted[output, i]
                gap += (residual - ridges[i] * alpha[output, i]) ** 2 / ridges[i]
                primal += residual**2 / ridges[i] + alpha[output, i] * fitted[output, i]
    return gap / max(primal, 1e-200)
