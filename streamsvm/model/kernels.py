"""Kernels, evaluated one point against many.

Points are stored in one flat array, feature by feature, with gamma already folded into the coordinates.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from streamsvm._utils.compiled import compile_inlined, compile_strict
from streamsvm._utils.simd import (
    VECTOR_LANES,
    Vector,
    broadcast_scalar,
    compute_sqrt,
    load_vector,
    multiply_add,
    store_vector,
    view_as_floats,
    view_as_integers,
)

RBF, LAPLACIAN, MATERN12, MATERN32, LINEAR, POLY = range(6)  # model files store these codes
COORDINATE_LIMIT = 1e9  # squares and their sums stay finite in float32
_MAX_EXPONENT = 40.0  # keeps later products clear of denormals
_LOG2_E = math.log2(math.e)
_ROUNDING_OFFSET = 1.5 * 2**23  # a float32 of this size has no fractional bits


class Kernel(NamedTuple):
    code: int
    gamma_power: float  # coordinates are multiplied by gamma to this power
    default_gamma: float  # where a search starts, for points at a mean squared distance of 1 from their centre
    stationary: bool
    rotation_invariant: bool = True


KERNELS = {
    "rbf": Kernel(RBF, 0.5, 0.5, True),
    "laplacian": Kernel(LAPLACIAN, 1.0, 0.25, True, rotation_invariant=False),
    "matern12": Kernel(MATERN12, 1.0, 0.25, True),
    "matern32": Kernel(MATERN32, 1.0, 0.7, True),
    "linear": Kernel(LINEAR, 0.0, 1.0, False),
    "poly": Kernel(POLY, 0.5, 0.5, False),
}
KERNEL_NAMES = tuple(KERNELS)
KERNELS_BY_CODE = {kernel.code: kernel for kernel in KERNELS.values()}


@compile_inlined
def compute_exp_negative(x: Vector) -> Vector:
    """exp(-x) for x >= 0, as a power of two times a polynomial."""
    x = min(x, _MAX_EXPONENT)
    shifted = multiply_add(x, -_LOG2_E, _ROUNDING_OFFSET)  # its low bits hold the exponent
    r = multiply_add(x, -_LOG2_E, _ROUNDING_OFFSET - shifted)
    p = multiply_add(r, 1.5403530393e-4, 1.3400432166e-3)
    p = multiply_add(p, r, 9.6181291076e-3)
    p = multiply_add(p, r, 5.5503272143e-2)
    p = multiply_add(p, r, 2.4022650696e-1)
    p = multiply_add(p, r, 6.9314720670e-1)
    p = multiply_add(p, r, 1.0)
    return view_as_floats(view_as_integers(p) + (view_as_integers(shifted) << 23))


@compile_inlined
def compute_squared_distances(points: np.ndarray, count: int, start: int, point: np.ndarray) -> Vector:
    total = broadcast_scalar(f32(0.0))
    for k in range(len(point)):
        difference = point[k] - load_vector(points, k * count + start)  # expanding the square would cancel
        total = multiply_add(difference, difference, total)
    return total


@compile_inlined
def compute_kernel_values(code: int, points: np.ndarray, count: int, start: int, point: np.ndarray) -> Vector:
    """The kernel between `point` and one vector of the `count` points, from the index `start`."""
    total = broadcast_scalar(f32(0.0))
    if code >= LINEAR:
        for k in range(len(point)):
            total = multiply_add(load_vector(points, k * count + start), point[k], total)
        base = max(min(total + 1.0, COORDINATE_LIMIT), -COORDINATE_LIMIT)
        return total if code == LINEAR else base * base * base
    if code == LAPLACIAN:
        for k in range(len(point)):
            total = total + abs(load_vector(points, k * count + start) - point[k])
        return compute_exp_negative(total)
    total = compute_squared_distances(points, count, start, point)
    if code == RBF:
        return compute_exp_negative(total)
    if code == MATERN12:
        return compute_exp_negative(compute_sqrt(total))
    distance = min(compute_sqrt(total * 3.0), _MAX_EXPONENT)
    decay = compute_exp_negative(distance)
    return multiply_add(distance, decay, decay)


@compile_strict
def compute_kernel_row(code: int, points: np.ndarray, point: np.ndarray, out: np.ndarray) -> None:
    """out[j] = k(point, the j-th of the points). The points are padded to whole vectors."""
    for start in range(0, len(out) - VECTOR_LANES + 1, VECTOR_LANES):
        store_vector(out, start, compute_kernel_values(code, points, len(out), start, point))


def compute_kernel_diagonal(code: int, points: np.ndarray) -> np.ndarray:
    """k(x, x) for every point."""
    if KERNELS_BY_CODE[code].stationary:
        return np.ones(points.shape[1], f32)
    norms = np.square(points).sum(axis=0)
    return norms if code == LINEAR else np.minimum(norms + 1, COORDINATE_LIMIT) ** 3
