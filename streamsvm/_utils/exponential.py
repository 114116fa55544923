"""exp(-x) of vectors. The C library's is a scalar call."""

import math

from streamsvm._utils.simd import Vector, dispatch_by_precision, multiply_add, view_as_floats, view_as_integers

MAX_EXPONENT = 40.0  # keeps later products clear of denormals
_LOG2_E = math.log2(math.e)
_ROUNDING_OFFSET = 1.5 * 2**23  # a float32 of this size has no fractional bits
_SQUARING_COUNT = 8
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(order) for order in range(8, 0, -1))


def _compute_single(x: Vector) -> Vector:
    """A power of two times a polynomial."""
    x = min(x, MAX_EXPONENT)
    shifted = multiply_add(x, -_LOG2_E, _ROUNDING_OFFSET)  # its low bits hold the exponent
    r = multiply_add(x, -_LOG2_E, _ROUNDING_OFFSET - shifted)
    p = multiply_add(r, 1.5403530393e-4, 1.3400432166e-3)
    p = multiply_add(p, r, 9.6181291076e-3)
    p = multiply_add(p, r, 5.5503272143e-2)
    p = multiply_add(p, r, 2.4022650696e-1)
    p = multiply_add(p, r, 6.9314720670e-1)
    p = multiply_add(p, r, 1.0)
    return view_as_floats(view_as_integers(p) + (view_as_integers(shifted) << 23))


def _compute_double(x: Vector) -> Vector:
    """Repeated squaring. Holding exp(r) - 1 keeps the absolute error at one rounding."""
    r = min(x, MAX_EXPONENT) * -(0.5**_SQUARING_COUNT)
    p = r * _TAYLOR_COEFFICIENTS[0]
    for coefficient in _TAYLOR_COEFFICIENTS[1:]:
        p = (p + coefficient) * r
    for _ in range(_SQUARING_COUNT):
        p = multiply_add(p, p, p + p)
    return p + 1.0


compute_exp_negative = dispatch_by_precision(_compute_single, _compute_double)
"""exp(-x) for x >= -MAX_EXPONENT in float32, and for x >= 0 in float64."""
