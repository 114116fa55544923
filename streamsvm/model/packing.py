"""A region's model as one array of 4-byte words, which compiled code evaluates in place.

header        kernel, columns, dimensions, outputs, support (padded), rotated, support, unused (int32)
columns, outputs                                                                           (int32)
centre, scales, intercepts, the score of absent classes, the trend's weight, the bend      (float32)
points (dimensions × support), coefficients (outputs × support), from a multiple of 16 words
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from streamsvm._utils.compiled import (
    LANES,
    compile_strict,
    compile_vectorized,
    float_to_bits,
    pad_length,
)
from streamsvm.model.kernels import COORDINATE_LIMIT, KERNELS_BY_CODE, compute_kernel_row

_HEADER = 8
_KERNEL_COUNT = len(KERNELS_BY_CODE)
_DAMAGES = (
    "the word count",
    "the kernel code",
    "the dimension count",
    "the output count",
    "the width",
    "a column or output index",
)


class Expansion(NamedTuple):
    """Output outputs[o] is intercepts[o] + trend_weight * trend + Σ_j coefficients[o, j] * k(z, points[:, j]),

    where z is `scales` applied to x[columns] − centre. A score s is then replaced by s + bend * s³.
    """

    kernel: int
    columns: np.ndarray
    centre: np.ndarray
    scales: np.ndarray
    points: np.ndarray
    outputs: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray
    absent: float
    trend_weight: float = 0.0  # this and `bend` are 0 except in models of format 1
    bend: float = 0.0


def make_constant_expansion(outputs: np.ndarray, values: np.ndarray, absent: float) -> Expansion:
    empty = np.empty(0)
    return Expansion(0, empty, empty, empty, np.empty((0, 0)), outputs, np.empty((len(outputs), 0)), values, absent)


@compile_strict
def _compute_offsets(words: np.ndarray) -> tuple[int, ...]:
    """Where each part after the header starts, and where the last one ends."""
    n_columns, n_dims, n_outputs = _read_integer(words, 1), _read_integer(words, 2), _read_integer(words, 3)
    outputs = _HEADER + n_columns
    centre = outputs + n_outputs
    scales = centre + n_columns
    intercepts = scales + n_columns * (n_dims if _read_integer(words, 5) else 1)
    points = (intercepts + n_outputs + 3 + 15) // 16 * 16
    end = points + (n_dims + n_outputs) * _read_integer(words, 4)
    return _HEADER, outputs, centre, scales, intercepts, intercepts + n_outputs + 3, points, end


@compile_strict
def _read_integer(words: np.ndarray, index: int) -> int:
    return int(np.int64(np.uint32(float_to_bits(words[index]))))


def pack_expansion(model: Expansion) -> np.ndarray:
    (n_dims, n_support), n_outputs = model.points.shape, len(model.outputs)
    sizes = [len(model.columns), n_dims, n_outputs, pad_length(n_support), model.scales.ndim - 1, n_support]
    header = np.array([model.kernel, *sizes, 0], np.int32)
    offsets = _compute_offsets(header.view(f32))
    words = np.zeros(offsets[-1], f32)
    words.view(np.int32)[: offsets[2]] = np.concatenate([header, model.columns, model.outputs])
    trailing_scalars = [model.absent, model.trend_weight, model.bend]
    words[offsets[2] : offsets[5]] = np.concatenate(
        [model.centre, model.scales.ravel(), model.intercepts, trailing_scalars]
    )
    table = words[offsets[6] :].reshape(n_dims + n_outputs, pad_length(n_support))
    table[:n_dims, :n_support], table[n_dims:, :n_support] = model.points, model.coefficients
    return words


@compile_strict
def measure_scratch(words: np.ndarray, n_features: int, n_outputs: int) -> int:
    """Return the scratch size of `evaluate_expansion`. If that cannot safely run, return minus a `_DAMAGES` index."""
    if len(words) < _HEADER:
        return 0
    n_columns, n_dims, output_count = _read_integer(words, 1), _read_integer(words, 2), _read_integer(words, 3)
    width, rotated, n_support = _read_integer(words, 4), _read_integer(words, 5), _read_integer(words, 6)
    if _read_integer(words, 0) >= _KERNEL_COUNT:
        return -1
    if not n_dims <= n_columns <= n_features or rotated > 1 or (not rotated and n_dims < n_columns):
        return -2
    if not 0 < output_count <= n_outputs:
        return -3
    if width % LANES or n_support > width:
        return -4
    if _compute_offsets(words)[-1] != len(words):
        return 0
    for index in range(n_columns + output_count):
        if _read_integer(words, _HEADER + index) >= (n_features if index < n_columns else n_outputs):
            return -5
    return width + n_dims + n_columns + 1


def unpack_expansion(words: np.ndarray, n_features: int, n_outputs: int) -> Expansion:
    """Views of a packed model's parts. Raises ValueError unless `evaluate_expansion` can safely run on it."""
    integers = words.view(np.int32)
    header = integers[:_HEADER].tolist()
    if (size := measure_scratch(words, n_features, n_outputs)) <= 0:
        raise ValueError(
            f"{_DAMAGES[-size]} is out of range, with the header {header}, {len(words)} words, "
            f"n_features={n_features} and n_outputs={n_outputs}"
        )
    kernel, n_columns, n_dims, output_count, width, rotated, n_support, _ = header
    offsets = _compute_offsets(words)
    columns, outputs = integers[offsets[0] : offsets[1]], integers[offsets[1] : offsets[2]]
    scales, scalars = words[offsets[3] : offsets[4]], words[offsets[4] : offsets[5]]
    table = words[offsets[6] :].reshape(n_dims + output_count, width)[:, :n_support]
    scales = scales.reshape(n_dims, n_columns) if rotated else scales
    centre, trailing_scalars = words[offsets[2] : offsets[3]], scalars[-3:].tolist()
    return Expansion(
        kernel, columns, centre, scales, table[:n_dims], outputs, table[n_dims:], scalars[:-3], *trailing_scalars
    )


@compile_vectorized
def evaluate_expansion(words: np.ndarray, x: np.ndarray, trend: float, scratch: np.ndarray, out: np.ndarray) -> None:
    """One region's outputs at one point. `scratch` holds a kernel row, a point and its centred features."""
    kernel, n_columns, n_dims = _read_integer(words, 0), _read_integer(words, 1), _read_integer(words, 2)
    n_outputs, width, rotated = _read_integer(words, 3), _read_integer(words, 4), _read_integer(words, 5)
    _, outputs, centre, scales, intercepts, _, points, _ = _compute_offsets(words)
    row, point = scratch[:width], scratch[width : width + n_dims]
    centred = scratch[width + n_dims : width + n_dims + n_columns]
    for c in range(n_columns):
        centred[c] = x[float_to_bits(words[_HEADER + c])] - words[centre + c]
    for k in range(n_dims):
        if rotated:
            total, matrix_row = 0.0, words[scales + k * n_columns :]
            for c in range(n_columns):
                total += np.float64(centred[c]) * matrix_row[c]
        else:
            total = np.float64(centred[k]) * words[scales + k]
        point[k] = min(max(total, -COORDINATE_LIMIT), COORDINATE_LIMIT)
    for o in range(len(out)):
        out[o] = words[intercepts + n_outputs]
    compute_kernel_row(kernel, words[points : points + n_dims * width], point, row)
    for o in range(n_outputs):
        coefficients = words[points + (n_dims + o) * width :]
        total = 0.0
        for j in range(width):
            total += np.float64(coefficients[j]) * row[j]
        total += words[intercepts + o] + words[intercepts + n_outputs + 1] * trend
        out[float_to_bits(words[outputs + o])] = total + words[intercepts + n_outputs + 2] * total * total * total


SUMMARY = np.dtype(
    [
        ("n_rows", "<i8"),
        ("n_owned", "<i8"),
        ("n_support", "<i8"),
        ("n_features", "<i8"),
        ("kernel", "S16"),
        ("C", "<f8"),
        ("gamma", "<f8"),
        ("epsilon", "<f8"),
        ("gap", "<f8"),
        ("validation_loss", "<f8"),
        ("weight", "<f8"),
        ("target_scale", "<f8"),
        ("slope", "<f8"),
        ("norm", "<f8"),
        ("kernel_bound", "<f8"),
    ]
)
