"""A Gram matrix whose rows are computed on first use and cached up to a byte limit."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import allocate_aligned_zeros, compile_inlined, compile_strict, compile_vectorized
from streamsvm._utils.simd import (
    VECTOR_LANES,
    Vector,
    broadcast_scalar,
    convert_to_float64,
    load_vector,
    mirror_block,
    multiply_add,
    reduce_sum,
    store_vector,
)
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.model.kernels import Kernel, compute_kernel_diagonal, compute_kernel_values, is_stationary

MIN_CACHED_ROWS = 4


class Gram(NamedTuple):
    kernel: Kernel
    tiles: np.ndarray  # (vectors, features, lanes): the points, in the order in which a row reads them
    points_by_row: np.ndarray  # (n, features)
    diagonal: np.ndarray
    rows: np.ndarray  # (slots, n)
    row_to_slot: np.ndarray  # -1 where a row is not cached
    slot_to_row: np.ndarray  # the row in each slot; the last entry is the next slot to fill


class KernelCache:
    """One worker's memory for kernel matrices. `n_bytes` bounds the cached rows, and never changes a result."""

    def __init__(self, n_bytes: int) -> None:
        self._max_entries, self._entries = n_bytes // 4, allocate_aligned_zeros(0)

    def reserve_entries(self, count: int) -> np.ndarray:
        """Return `count` float32 entries, which invalidates those returned before."""
        if len(self._entries) < count:
            self._entries = allocate_aligned_zeros(0)  # release before growing
            self._entries = allocate_aligned_zeros(max(count, min(2 * count, self._max_entries)))
        return self._entries[:count]

    def create_gram(self, kernel: Kernel, points: np.ndarray) -> Gram:
        """`points` has the shape (padded rows, features)."""
        n, n_dims = points.shape
        slots = min(n, max(self._max_entries // n, MIN_CACHED_ROWS))
        slot_to_row = np.full(slots + 1, -1, np.int32)
        slot_to_row[-1] = 0
        rows, tiles = (
            self.reserve_entries(slots * n).reshape(slots, n),
            allocate_aligned_zeros(n // VECTOR_LANES, n_dims, VECTOR_LANES),
        )
        tiles[:] = points.reshape(-1, VECTOR_LANES, n_dims).swapaxes(1, 2)
        diagonal = compute_kernel_diagonal(kernel, points)
        return Gram(kernel, tiles, points, diagonal, rows, np.full(n, -1, np.int32), slot_to_row)


@compile_inlined
def _compute_entries(gram: Gram, i: int, start: int) -> Vector:
    """One vector of row i, from the column `start`."""
    point = gram.points_by_row[i]
    return compute_kernel_values(gram.kernel, gram.tiles, np.int64(VECTOR_LANES), start * len(point), point)


@compile_strict
def fetch_row(gram: Gram, i: int, pinned_slot: int) -> int:
    """The slot that holds row i. Eviction is round-robin and skips `pinned_slot`."""
    slot = gram.row_to_slot[i]
    if slot >= 0:
        return slot
    slots = len(gram.rows)
    slot = gram.slot_to_row[slots]
    if slot == pinned_slot:
        slot = (slot + 1) % slots
    gram.slot_to_row[slots] = (slot + 1) % slots
    if gram.slot_to_row[slot] >= 0:
        gram.row_to_slot[gram.slot_to_row[slot]] = -1
    gram.slot_to_row[slot] = i
    gram.row_to_slot[i] = slot
    for start in range(0, len(gram.diagonal), VECTOR_LANES):
        store_vector(gram.rows[slot], start, _compute_entries(gram, i, start))
    return slot


@compile_strict
def _fill_rows(gram: Gram, first: int, stop: int) -> None:
    """Compute these rows from their diagonal tile on, and mirror them into the later rows."""
    rows, n = gram.rows, len(gram.rows)
    for top in range(first, stop, VECTOR_LANES):
        for left in range(top, n, VECTOR_LANES):
            for i in range(top, top + VECTOR_LANES):
                store_vector(rows, i * n + left, _compute_entries(gram, i, left))
            for column in range(left, left + VECTOR_LANES * (left != top), 8):
                for row in range(top, top + VECTOR_LANES, 8):
                    mirror_block(rows, row, column)


def fill_cache(gram: Gram) -> None:
    """Compute all rows at about half their cost, by symmetry, if the cache is still empty and holds them all."""
    n = len(gram.diagonal)
    if len(gram.rows) < n or gram.slot_to_row[0] >= 0:
        return
    for rows in _iter_row_ranges(gram):
        _fill_rows(gram, *rows)
    gram.row_to_slot[:] = gram.slot_to_row[:n] = np.arange(n)


def _iter_row_ranges(gram: Gram) -> Iterator[tuple[int, int]]:
    n, stride = len(gram.diagonal), compute_rows_per_call(gram)
    for start in range(0, n, stride):
        raise_if_cancelled()
        yield start, min(start + stride, n)


@compile_vectorized
def _accumulate_rows(gram: Gram, alpha: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Rows are added in pairs, which halves the traffic to `out`."""
    pending = -1
    for i in range(start, stop):
        if alpha[i] == 0.0:
            continue
        if pending < 0:
            pending = i
            continue
        slot = fetch_row(gram, pending, np.int64(-1))
        first, second = gram.rows[slot], gram.rows[fetch_row(gram, i, slot)]
        first_weight, second_weight, pending = alpha[pending], alpha[i], -1
        for j in range(len(out)):
            out[j] += first_weight * first[j] + second_weight * second[j]
    if pending >= 0:
        row, weight = gram.rows[fetch_row(gram, pending, np.int64(-1))], alpha[pending]
        for j in range(len(out)):
            out[j] += weight * row[j]


def multiply_gram(gram: Gram, alpha: np.ndarray) -> np.ndarray:
    """K @ alpha, summed in float64."""
    out = np.zeros(len(alpha))
    for rows in _iter_row_ranges(gram):
        _accumulate_rows(gram, alpha, *rows, out)
    return out


@compile_strict
def _accumulate_triangle(
    gram: Gram, alpha: np.ndarray, first: int, stop: int, sums: np.ndarray, out: np.ndarray
) -> None:
    n = len(alpha)
    for top in range(first, stop, VECTOR_LANES):
        for i in range(top, top + VECTOR_LANES):
            total = broadcast_scalar(np.float32(0.0))
            for left in range(top, n, VECTOR_LANES):
                values = _compute_entries(gram, i, left)
                total = multiply_add(values, load_vector(alpha, left), total)
                store_vector(sums, left, multiply_add(values, alpha[i], load_vector(sums, left)))
            out[i] += reduce_sum(convert_to_float64(total))
        for left in range(top + VECTOR_LANES, n, VECTOR_LANES):
            store_vector(out, left, load_vector(out, left) + convert_to_float64(load_vector(sums, left)))
            store_vector(sums, left, broadcast_scalar(np.float32(0.0)))


def multiply_without_cache(gram: Gram, alpha: np.ndarray) -> np.ndarray:
    """K @ alpha for a dense `alpha`. Each pair of points is computed once, and no row is stored.

    Short runs of terms are summed in float32, which adds an error of the size of the kernel's own.
    """
    out, (weights, sums) = np.zeros(len(alpha)), allocate_aligned_zeros(2, len(alpha))
    weights[:] = alpha
    for rows in _iter_row_ranges(gram):
        _accumulate_triangle(gram, weights, *rows, sums, out)
    return out


def estimate_rounding_error(gram: Gram) -> float:
    """Return how far below 0 float32 may move an eigenvalue of a stationary kernel's matrix, or else 0."""
    return 2.0**-24 * len(gram.diagonal) ** 0.5 * is_stationary(gram.kernel)


def compute_rows_per_call(gram: Gram) -> int:
    """Return the row limit of one compiled call, so that Python can handle SIGINT between calls."""
    n, n_dims = gram.points_by_row.shape
    return VECTOR_LANES * max(1, 2**24 // (n * (n_dims + 16)))
