"""Training rows: one float32 matrix, with the columns features, targets, offsets, weight and fold."""

from typing import NamedTuple

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_inlined, compile_strict, float_to_bits
from streamsvm._utils.simd import prefetch_line
from streamsvm._utils.sorting import argsort_hashes

WEIGHT, FOLD = -2, -1
_PREFETCH_ROWS = 16


class RowLayout(NamedTuple):
    feature_count: int
    target_count: int  # a classifier has one column of codes
    offset_count: int = 0  # the base model's scores, in the units of the regions' scores

    @property
    def width(self) -> int:
        return sum(self) + 2

    def get_features(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, : self.feature_count]

    def get_targets(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.feature_count : self.feature_count + self.target_count]

    def get_offsets(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.feature_count + self.target_count : WEIGHT]


@compile_strict
def mix_hash(state: u64, value: u64) -> u64:
    state = (state ^ value) * u64(0x9E3779B97F4A7C15)
    return state ^ (state >> u64(29))


@compile_strict
def _mix_keys(keys: np.ndarray, seed: int, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = mix_hash(mix_hash(mix_hash(u64(seed), u64(1)), keys[i]), u64(1))


def hash_keys(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return uniformly distributed bits for each integer."""
    out = np.empty(len(keys), u64)
    _mix_keys(keys.astype(u64), seed, out)
    return out


@compile_strict
def _hash_rows(rows: np.ndarray, column_count: int, seed: int, keys: np.ndarray) -> None:
    for i in range(len(rows)):
        state = u64(seed)
        for k in range(column_count):
            state = mix_hash(state, u64(np.uint32(float_to_bits(rows[i, k]))))
        keys[i] = mix_hash(state, u64(1))


def hash_rows(rows: np.ndarray, column_count: int, seed: int = 0) -> np.ndarray:
    """Hash the first columns of each row of a float32 matrix."""
    keys = np.empty(len(rows), u64)
    _hash_rows(rows, column_count, seed, keys)
    return keys


@compile_inlined
def prefetch_row(rows: np.ndarray, indices: np.ndarray, position: int) -> None:
    """Start loading the row that a loop over `indices` will need soon."""
    start = np.int64(indices[min(position + _PREFETCH_ROWS, len(indices) - 1)]) * rows.shape[1]
    prefetch_line(rows, start)
    prefetch_line(rows, start + rows.shape[1] - 1)


@compile_strict
def _merge_duplicates(rows: np.ndarray, order: np.ndarray, out: np.ndarray) -> int:
    count, weight, key_count = 0, 0.0, rows.shape[1] + WEIGHT
    for position in range(len(order)):
        prefetch_row(rows, order, position)
        i, k = u64(order[position]), 0
        while count > 0 and k < key_count and rows[i, k] == out[count - 1, k]:
            k += 1
        if k < key_count:
            for k in range(rows.shape[1]):
                out[count, k] = rows[i, k]
            count, weight = count + 1, 0.0
        weight += rows[i, WEIGHT]
        out[count - 1, WEIGHT] = weight
    return count


def deduplicate_and_shuffle_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the distinct rows with their summed weights, in a random order that does not depend on the order given.

    A merged row has the fold of its first copy. Any prefix of the result is a uniform sample.
    """
    out = np.empty_like(rows)
    return out[: _merge_duplicates(rows, argsort_hashes(hash_rows(rows, rows.shape[1] + WEIGHT, seed)), out)]
