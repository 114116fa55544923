"""Solving (K + diag(ridges))·α = t by a Cholesky factorisation UᵀU, in the precision of the points.

U is stored as panels of one vector's width. Panel p holds its columns of the rows up to its diagonal tile, one row
after another, so that the inner loop reads consecutive memory. LAPACK would need the full matrix and the GIL.
"""

import numpy as np

from streamsvm._utils.compiled import compile_inlined, compile_strict
from streamsvm._utils.simd import (
    VECTOR_LANES,
    Vector,
    convert_to_float64,
    load_vector,
    multiply_add,
    reduce_sum,
    store_vector,
)
from streamsvm.model.kernels import Kernel, compute_kernel_values

_WIDTH = VECTOR_LANES


@compile_strict
def count_factor_rows(row_count: int) -> int:
    """Return the length of a factor, whose shape is (length, VECTOR_LANES), for a multiple of VECTOR_LANES rows."""
    return row_count * (row_count // _WIDTH + 1) // 2


@compile_inlined
def _finish_row(panel: np.ndarray, pivots: np.ndarray, row: int, is_diagonal: bool, values: Vector) -> Vector:
    """Divide a row by its pivot. The diagonal of U holds the pivots' inverses."""
    lane = row % _WIDTH
    if is_diagonal:
        store_vector(panel[row], 0, values)
        inverse = 1 / np.sqrt(panel[row, lane])
    else:
        inverse = pivots[row, lane]
    values = values * inverse
    store_vector(panel[row], 0, values)
    if is_diagonal:
        panel[row, lane] = inverse
    return values


@compile_strict
def fill_panels(kernel: Kernel, columns: np.ndarray, points: np.ndarray, panels: np.ndarray) -> None:
    """Store the kernel matrix of `points` in the layout of U. `columns` is the transpose of these and maybe more."""
    for left in range(0, len(points), _WIDTH):
        panel = panels[count_factor_rows(left) :]
        for row in range(left + _WIDTH):
            store_vector(panel[row], 0, compute_kernel_values(kernel, columns, columns.shape[1], left, points[row]))


@compile_strict
def multiply_panels(panels: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the product of the kernel matrix and `values`. Both are float64."""
    for left in range(0, len(values), _WIDTH):
        panel, tile = panels[count_factor_rows(left) :], load_vector(values, left)
        total = tile * 0.0
        for row in range(left + _WIDTH):
            entries = convert_to_float64(load_vector(panel[row], 0))
            total = multiply_add(entries, values[row], total)
            if row < left:
                out[row] += reduce_sum(entries * tile)
        store_vector(out, left, total)


@compile_strict
def factorize_panels(ridges: np.ndarray, factor: np.ndarray) -> None:
    """Replace a kernel matrix by U. If its sum with the ridges is not positive definite, U holds NaN."""
    for left in range(0, len(ridges), _WIDTH):
        panel = factor[count_factor_rows(left) :]
        for lane in range(_WIDTH):
            panel[left + lane, lane] += ridges[left + lane]
        for row in range(0, left + _WIDTH, 4):  # four rows share each load
            lane, is_diagonal = row % _WIDTH, row >= left
            pivots = factor[count_factor_rows(row - lane) :]
            first, second = load_vector(panel[row], 0) * -1.0, load_vector(panel[row + 1], 0) * -1.0
            third, fourth = load_vector(panel[row + 2], 0) * -1.0, load_vector(panel[row + 3], 0) * -1.0
            for k in range(row):
                values, multipliers = load_vector(panel[k], 0), pivots[k][lane:]
                first = multiply_add(values, multipliers[0], first)
                second = multiply_add(values, multipliers[1], second)
                third = multiply_add(values, multipliers[2], third)
                fourth = multiply_add(values, multipliers[3], fourth)
            first = _finish_row(panel, pivots, row, is_diagonal, first * -1.0)
            second = multiply_add(first, pivots[row, lane + 1], second)
            third = multiply_add(first, pivots[row, lane + 2], third)
            fourth = multiply_add(first, pivots[row, lane + 3], fourth)
            second = _finish_row(panel, pivots, row + 1, is_diagonal, second * -1.0)
            third = multiply_add(second, pivots[row + 1, lane + 2], third)
            fourth = multiply_add(second, pivots[row + 1, lane + 3], fourth)
            third = _finish_row(panel, pivots, row + 2, is_diagonal, third * -1.0)
            fourth = multiply_add(third, pivots[row + 2, lane + 3], fourth)
            _finish_row(panel, pivots, row + 3, is_diagonal, fourth * -1.0)


@compile_strict
def solve_factorized(factor: np.ndarray, values: np.ndarray) -> None:
    """Replace `values`, which has an entry for each factorised point, by the solution."""
    for left in range(0, len(values), _WIDTH):
        panel, tile = factor[count_factor_rows(left) :], values[left:]
        even = load_vector(values, left) * -1.0
        odd = even * 0.0
        for k in range(0, left, 2):
            even = multiply_add(load_vector(panel[k], 0), values[k], even)
            odd = multiply_add(load_vector(panel[k + 1], 0), values[k + 1], odd)
        store_vector(values, left, (even + odd) * -1.0)
        for lane in range(_WIDTH):
            value = tile[lane] = tile[lane] * panel[left + lane, lane]
            for later in range(lane + 1, _WIDTH):
                tile[later] -= value * panel[left + lane, later]
    for left in range(len(values) - _WIDTH, -1, -_WIDTH):
        panel, tile = factor[count_factor_rows(left) :], values[left:]
        for lane in range(_WIDTH - 1, -1, -1):
            value = tile[lane] = tile[lane] * panel[left + lane, lane]
            for earlier in range(lane):
                tile[earlier] -= value * panel[left + earlier, lane]
        solved = load_vector(values, left)
        for k in range(left):
            values[k] -= reduce_sum(load_vector(panel[k], 0) * solved)
