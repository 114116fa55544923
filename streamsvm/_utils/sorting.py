"""Sorting faster than `np.argsort`, and searching and selection for compiled code."""

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_inlined, compile_strict, float_to_bits
from streamsvm._utils.simd import VECTOR_LANES, Vector, broadcast_scalar, load_vector, store_vector, view_as_integers

INDEX_MASK = 0xFFFFFFFF


@compile_strict
def make_sort_key(value: np.float32, index: int) -> np.int64:
    """Return an int64 that is ordered by `value`, then by `index`. NumPy sorts these three times as fast as indices."""
    bits = np.int64(float_to_bits(value))
    return (bits ^ (bits >> 63 & 0x7FFFFFFF)) << 32 | index


def argsort_hashes(hashes: np.ndarray) -> np.ndarray:
    """A stable argsort of uint64 values, which is fast if their high bits seldom tie."""
    mask = u64((1 << len(hashes).bit_length()) - 1)
    keys = hashes & ~mask | np.arange(len(hashes), dtype=u64)
    keys.sort()
    order = (keys & mask).view(np.int64)
    return order.take(np.argsort(hashes.take(order), kind="stable"))  # linear on sorted runs


def find_distinct_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the inverse of `np.unique`."""
    order, inverse = argsort_hashes(hashes), np.empty(len(hashes), np.intp)
    ordered = hashes.take(order)
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first], inverse


@compile_inlined
def count_edges_below(edges: np.ndarray, values: Vector) -> Vector:
    """Count by the signs of the differences, which is faster than a binary search for up to hundreds of edges."""
    counts = broadcast_scalar(np.int32(0))
    for index in range(len(edges)):
        counts = counts - (view_as_integers(edges[index] + np.float32(0.0) - values) >> 31)  # -0.0 becomes 0.0
    return counts


@compile_inlined
def locate_column(edges: np.ndarray, rows: np.ndarray, column: int, values: np.ndarray, counts: np.ndarray) -> None:
    """Copy one vector of a column to `values`, and fill `counts` with the number of `edges` below each."""
    for row in range(len(rows)):
        values[row] = rows[row, column]
    store_vector(counts, 0, count_edges_below(edges, load_vector(values, 0)))


def allocate_column_buffers() -> tuple[np.ndarray, np.ndarray]:
    """Return the `values` and `counts` of `locate_column`."""
    return np.zeros(VECTOR_LANES, np.float32), np.empty(VECTOR_LANES, np.int32)


@compile_strict
def select_value(values: np.ndarray, rank: int) -> float:
    """Return the value at index `rank` of the sorted `values`, which are reordered (Hoare's selection)."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, left, right = values[rank], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while pivot < values[right]:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        low, high = left if right < rank else low, right if rank < left else high
    return values[rank]
