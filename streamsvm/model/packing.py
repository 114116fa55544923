"""A region's model as one array of 4-byte words.

header        kernel, columns, dimensions, outputs, stride, rotated, support, number types (int32)
columns, outputs                                                                           (int32)
centre, scales, intercepts, the score of absent classes, the trend's weight, the bend      (float32)
points (dimensions × stride), then coefficients (outputs × stride), from a multiple of 16 words

The number types are 4 × that of the points + that of the coefficients. Each row of a table of integers is multiplied
by a float32 step, and the steps precede the table. A table ends on a multiple of 2 words.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from streamsvm._utils.compiled import compile_strict, float_to_bits
from streamsvm._utils.simd import VECTOR_LANES
from streamsvm.model.kernels import KERNELS

NUMBER_TYPES = tuple(map(np.dtype, ("<f4", "<f8", "<i2", "i1")))
_FLOAT32, _FLOAT64, _INT16, _INT8 = range(4)
_ITEM_BYTES = tuple(dtype.itemsize for dtype in NUMBER_TYPES)
HEADER_WORDS = 8
_KERNEL_COUNT = len(KERNELS)
_HEADER_ERRORS = (
    "the word count",
    "the kernel code",
    "the dimension count",
    "the output count",
    "the stride or a number type",
    "a column or output index",
)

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


class Expansion(NamedTuple):
    """Output outputs[o] is intercepts[o] + trend_weight * trend + Σ_j coefficients[o, j] * k(z, points[:, j]),

    where z is `scales` applied to x[columns] − centre. A score s is then replaced by s + bend * s³.
    """

    kernel: int
    columns: np.ndarray
    centre: np.ndarray
    scales: np.ndarray  # a matrix only in models of formats 1 and 2
    points: np.ndarray
    outputs: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray
    absent: float
    trend_weight: float = 0.0  # this and `bend` are 0 except in models of format 1
    bend: float = 0.0


class Quantization(NamedTuple):
    """A table whose values are integer multiples of `step` is stored as those integers."""

    dtype: np.dtype
    step: float = 1.0


class WordLayout(NamedTuple):
    """The counts of a packed model's header, and the word at which each part starts."""

    column_count: int
    dimension_count: int
    output_count: int
    support_count: int
    padded_count: int
    outputs: int
    centre: int
    scales: int
    intercepts: int
    points: int
    coefficients: int
    end: int


def make_constant_expansion(outputs: np.ndarray, values: np.ndarray, absent: float) -> Expansion:
    empty = np.empty(0)
    return Expansion(0, empty, empty, empty, np.empty((0, 0)), outputs, np.empty((len(outputs), 0)), values, absent)


@compile_strict
def read_integer(words: np.ndarray, index: int) -> int:
    return int(np.int64(np.uint32(float_to_bits(words[index]))))


@compile_strict
def _count_table_words(row_count: int, stride: int, number_type: int) -> int:
    return (row_count * (4 * (number_type >= _INT16) + stride * _ITEM_BYTES[number_type]) + 7) // 8 * 2


@compile_strict
def read_layout(words: np.ndarray) -> WordLayout:
    column_count, dimension_count, output_count = read_integer(words, 1), read_integer(words, 2), read_integer(words, 3)
    stride, support_count, number_types = read_integer(words, 4), read_integer(words, 6), read_integer(words, 7)
    outputs = HEADER_WORDS + column_count
    scales = outputs + output_count + column_count
    intercepts = scales + column_count * (dimension_count if read_integer(words, 5) else 1)
    points = (intercepts + output_count + 3 + 15) // 16 * 16
    coefficients = points + _count_table_words(dimension_count, stride, number_types // 4 % 4)
    return WordLayout(
        column_count,
        dimension_count,
        output_count,
        support_count,
        -(-support_count // VECTOR_LANES) * VECTOR_LANES,
        outputs,
        outputs + output_count,
        scales,
        intercepts,
        points,
        coefficients,
        coefficients + _count_table_words(output_count, stride, number_types % 4),
    )


def _encode_table(table: np.ndarray, quantization: Quantization) -> bytes:
    dtype, step = quantization
    if dtype.kind == "f":
        data = table.astype(dtype, copy=False).tobytes()
    else:
        data = f32(step).tobytes() * len(table) + np.rint(table / step).astype(dtype).tobytes()
    return data + bytes(-len(data) % 8)


def pack_expansion(
    model: Expansion,
    points: Quantization = Quantization(NUMBER_TYPES[_FLOAT32]),  # noqa: B008
    coefficients: Quantization = Quantization(NUMBER_TYPES[_FLOAT32]),  # noqa: B008
) -> bytes:
    (dimension_count, support_count), scalars = model.points.shape, [model.absent, model.trend_weight, model.bend]
    number_types = 4 * NUMBER_TYPES.index(points.dtype) + NUMBER_TYPES.index(coefficients.dtype)
    counts = len(model.columns), dimension_count, len(model.outputs), support_count, 0, support_count, number_types
    head = np.array([model.kernel, *counts, *model.columns.tolist(), *model.outputs.tolist()], "<i4").tobytes()
    head += np.concatenate([model.centre, model.scales, model.intercepts, scalars], dtype="<f4").tobytes()
    tables = _encode_table(model.points, points), _encode_table(model.coefficients, coefficients)
    return b"".join([head, bytes(-len(head) % 64), *tables])


@compile_strict
def _copy_scaled(values: np.ndarray, step: float, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = values[index] * out.dtype.type(step)


@compile_strict
def _decode_table(
    words: np.ndarray, number_type: int, row_count: int, stride: int, count: int, out: np.ndarray
) -> None:
    padded_count = len(out) // max(row_count, 1)
    for row in range(row_count):
        values = out[row * padded_count :][:count]
        if number_type == _FLOAT32:
            _copy_scaled(words[row * stride :], 1.0, values)
        elif number_type == _FLOAT64:
            _copy_scaled(words.view(np.float64)[row * stride :], 1.0, values)
        elif number_type == _INT16:
            _copy_scaled(words[row_count:].view(np.int16)[row * stride :], np.float64(words[row]), values)
        else:
            _copy_scaled(words[row_count:].view(np.int8)[row * stride :], np.float64(words[row]), values)


@compile_strict
def decode_tables(words: np.ndarray, layout: WordLayout, out: np.ndarray) -> None:
    """Fill `out` with the rows of the points and then of the coefficients, each padded to whole vectors.

    The padding repeats the first point, with coefficients of 0, so that it does not change the nearest point.
    """
    stride, number_types = read_integer(words, 4), read_integer(words, 7)
    count, padded_count = layout.support_count, layout.padded_count
    middle, end = layout.dimension_count * padded_count, (layout.dimension_count + layout.output_count) * padded_count
    points, coefficients = words[layout.points : layout.coefficients], words[layout.coefficients :]
    _decode_table(points, number_types // 4, layout.dimension_count, stride, count, out[:middle])
    _decode_table(coefficients, number_types % 4, layout.output_count, stride, count, out[middle:end])
    for start in range(0, end, max(padded_count, 1)):
        for index in range(start + count, start + padded_count):
            out[index] = out[start] if start < middle else 0.0


@compile_strict
def measure_scratch(words: np.ndarray, column_count: int, output_count: int) -> int:
    """Return the scratch size that evaluation needs. If it cannot safely run, return minus a `_HEADER_ERRORS` index."""
    if len(words) < HEADER_WORDS:
        return 0
    layout, stride, rotated = read_layout(words), read_integer(words, 4), read_integer(words, 5)
    if read_integer(words, 0) >= _KERNEL_COUNT:
        return -1
    is_diagonal = not rotated and layout.dimension_count == layout.column_count
    if not layout.dimension_count <= layout.column_count <= column_count or not (is_diagonal or rotated == 1):
        return -2
    if not 0 < layout.output_count <= output_count:
        return -3
    if not layout.support_count <= stride <= 4 * len(words) or read_integer(words, 7) >= 16:
        return -4
    if layout.end != len(words):
        return 0
    for index in range(layout.column_count + layout.output_count):
        if read_integer(words, HEADER_WORDS + index) >= (column_count if index < layout.column_count else output_count):
            return -5
    return (layout.dimension_count + layout.output_count + 2) * layout.padded_count + 2 * layout.column_count + 1


def unpack_expansion(words: np.ndarray, column_count: int, output_count: int) -> Expansion:
    """Return a packed model's parts. Raise ValueError unless evaluation can safely run on it."""
    integers = words.view(np.int32)
    if (size := measure_scratch(words, column_count, output_count)) <= 0:
        raise ValueError(
            f"{_HEADER_ERRORS[-size]} is out of range, with the header {integers[:HEADER_WORDS].tolist()}, "
            f"{len(words)} words, column_count={column_count} and output_count={output_count}"
        )
    layout = read_layout(words)
    table = np.empty((layout.dimension_count + layout.output_count, layout.padded_count))
    decode_tables(words, layout, table.reshape(-1))
    points, coefficients = np.vsplit(table[:, : layout.support_count], [layout.dimension_count])
    scales, scalars = words[layout.scales : layout.intercepts], words[layout.intercepts :][: layout.output_count + 3]
    return Expansion(
        int(integers[0]),
        integers[HEADER_WORDS : layout.outputs],
        words[layout.centre : layout.scales],
        scales.reshape(layout.dimension_count, layout.column_count) if integers[5] else scales,
        points,
        integers[layout.outputs : layout.centre],
        coefficients,
        scalars[:-3],
        *scalars[-3:].tolist(),
    )
