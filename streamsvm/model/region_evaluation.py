"""Evaluating packed regions at the points that they cover, in the precision of those points."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_inlined, compile_strict
from streamsvm._utils.simd import (
    VECTOR_LANES,
    broadcast_scalar,
    load_vector,
    multiply_add,
    reduce_max,
    reduce_sum,
    store_vector,
)
from streamsvm.model.kernels import COORDINATE_LIMIT, HYPERBOLIC, POLY, Kernel, compute_kernel_values
from streamsvm.model.packing import HEADER_WORDS, WordLayout, decode_tables, read_integer, read_layout
from streamsvm.model.tree_traversal import KEY_FIELD_MASK


class KernelConstants(NamedTuple):
    """The parameters that all regions' kernels share."""

    smoothing: float = 0.0
    coef0: float = 1.0
    degree: int = 3


class Queries(NamedTuple):
    """Points, and the weighted sums that their regions add to."""

    coordinates: np.ndarray  # (points, dimensions)
    trends: np.ndarray
    scores: np.ndarray  # (points, outputs)
    supports: np.ndarray


@compile_strict
def make_kernel(code: int, constants: KernelConstants) -> Kernel:
    constant = constants.smoothing if code == HYPERBOLIC else constants.coef0 if code == POLY else 0.0
    return Kernel(code, constant, constants.degree)


@compile_inlined
def project_point(words: np.ndarray, layout: WordLayout, x: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the region's coordinates of x, and then use the rest of it as scratch."""
    centred, is_rotated = out[layout.dimension_count :], read_integer(words, 5)
    for column in range(layout.column_count):
        centred[column] = x[read_integer(words, HEADER_WORDS + column)] - words[layout.centre + column]
    for k in range(layout.dimension_count):
        total = 0.0 if is_rotated else np.float64(centred[k]) * words[layout.scales + k]
        for column in range(layout.column_count * is_rotated):
            total += np.float64(centred[column]) * words[layout.scales + k * layout.column_count + column]
        out[k] = min(max(total, -COORDINATE_LIMIT), COORDINATE_LIMIT)


@compile_inlined
def multiply_vectors(first: np.ndarray, second: np.ndarray) -> float:
    """Return the inner product over the length of `first`, which is a multiple of the lane count."""
    total = broadcast_scalar(first.dtype.type(0))
    for start in range(0, len(first), VECTOR_LANES):
        total = multiply_add(load_vector(first, start), load_vector(second, start), total)
    return reduce_sum(total)


@compile_strict
def add_region_scores(
    words: np.ndarray,
    constants: KernelConstants,
    keys: np.ndarray,
    weights: np.ndarray,
    queries: Queries,
    scratch: np.ndarray,
) -> None:
    """Add one region's weighted scores at the points of `keys`, and its support: the largest kernel value there.

    A region without support vectors has a support of 1.
    """
    layout, kernel = read_layout(words), make_kernel(read_integer(words, 0), constants)
    count, dimension_count, output_count = layout.padded_count, layout.dimension_count, layout.output_count
    decode_tables(words, layout, scratch)
    values = scratch[(dimension_count + output_count) * count :][:count]
    point = scratch[(dimension_count + output_count + 1) * count :]
    scalars = words[layout.intercepts + output_count :]
    absent, trend_weight, bend = scalars[0], scalars[1], scalars[2]
    for key in keys:
        i, weight = key >> 20 & KEY_FIELD_MASK, weights[key & KEY_FIELD_MASK]
        project_point(words, layout, queries.coordinates[i], point)
        largest = broadcast_scalar(scratch.dtype.type(count == 0))
        for start in range(0, count, VECTOR_LANES):
            vector = compute_kernel_values(kernel, scratch, count, start, point[:dimension_count])
            store_vector(values, start, vector)
            largest = max(largest, vector)
        queries.supports[i] += weight * reduce_max(largest)
        stored = 0  # the region's outputs are in ascending order
        for output in range(queries.scores.shape[1]):
            score = np.float64(absent)
            if stored < output_count and read_integer(words, layout.outputs + stored) == output:
                score = multiply_vectors(values, scratch[(dimension_count + stored) * count :])
                score += np.float64(words[layout.intercepts + stored]) + trend_weight * queries.trends[i]
                score, stored = score + bend * score * score * score, stored + 1
            queries.scores[i, output] += weight * score
