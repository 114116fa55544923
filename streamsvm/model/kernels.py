"""Kernels, evaluated one point against many, in the precision of the points.

Points are stored in one flat array, feature by feature, with gamma already folded into the coordinates.
"""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_inlined
from streamsvm._utils.exponential import MAX_EXPONENT, compute_exp_negative
from streamsvm._utils.simd import Vector, broadcast_scalar, compute_sqrt, load_vector, multiply_add

RBF, LAPLACIAN, MATERN12, MATERN32, LINEAR, POLY, HYPERBOLIC = range(7)  # model files store these codes
COORDINATE_LIMIT = 1e9  # squares and their sums stay finite in float32
_MAX_POLYNOMIAL_VALUE = 1e27


class KernelType(NamedTuple):
    code: int
    gamma_power: float  # coordinates are multiplied by gamma to this power
    stationary: bool
    rotation_invariant: bool = True


KERNELS = {
    "rbf": KernelType(RBF, 0.5, True),
    "laplacian": KernelType(LAPLACIAN, 1.0, True, rotation_invariant=False),
    "matern12": KernelType(MATERN12, 1.0, True),
    "matern32": KernelType(MATERN32, 1.0, True),
    "linear": KernelType(LINEAR, 0.0, False),
    "poly": KernelType(POLY, 0.5, False),
    "hyperbolic": KernelType(HYPERBOLIC, 1.0, True),
}
KERNEL_NAMES = tuple(KERNELS)


class Kernel(NamedTuple):
    """A kernel for compiled code."""

    code: int
    constant: float = 0.0  # the hyperbolic kernel's smoothing, or the polynomial's coef0
    degree: int = 3  # of the polynomial


@compile_inlined
def compute_squared_distances(points: np.ndarray, count: int, start: int, point: np.ndarray) -> Vector:
    total = broadcast_scalar(points.dtype.type(0))
    for k in range(len(point)):
        difference = point[k] - load_vector(points, k * count + start)  # expanding the square would cancel
        total = multiply_add(difference, difference, total)
    return total


@compile_inlined
def compute_kernel_values(kernel: Kernel, points: np.ndarray, count: int, start: int, point: np.ndarray) -> Vector:
    """The kernel between `point` and one vector of the `count` points, from the index `start`."""
    code, total = kernel.code, broadcast_scalar(points.dtype.type(0))
    if code == LINEAR or code == POLY:
        for k in range(len(point)):
            total = multiply_add(load_vector(points, k * count + start), point[k], total)
        base = total + kernel.constant
        total = base
        for _ in range(1, kernel.degree if code == POLY else 1):
            total = max(min(total * base, _MAX_POLYNOMIAL_VALUE), -_MAX_POLYNOMIAL_VALUE)
        return total
    if code == LAPLACIAN:
        for k in range(len(point)):
            total = total + abs(load_vector(points, k * count + start) - point[k])
    else:
        total = compute_squared_distances(points, count, start, point)
    if code == MATERN32:
        total = min(compute_sqrt(total * 3.0), MAX_EXPONENT)
    elif code == MATERN12 or code == HYPERBOLIC:
        total = compute_sqrt(total + kernel.constant**2) - kernel.constant
    decay = compute_exp_negative(total)
    return multiply_add(total, decay, decay) if code == MATERN32 else decay


def is_stationary(kernel: Kernel) -> bool:
    return kernel.code not in (LINEAR, POLY)


def compute_kernel_diagonal(kernel: Kernel, points: np.ndarray) -> np.ndarray:
    """Return k(x, x) for every row of `points`."""
    if is_stationary(kernel):
        return np.ones(len(points), points.dtype)
    bases = np.square(points, dtype=np.float64).sum(axis=1) + kernel.constant
    values = (
        bases
        if kernel.code == LINEAR
        else bases.clip(max=_MAX_POLYNOMIAL_VALUE ** (1 / kernel.degree)) ** kernel.degree
    )
    return values.astype(points.dtype)
