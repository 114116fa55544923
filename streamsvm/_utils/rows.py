"""Training rows: one float32 matrix whose columns are the encoded features, then the target, weight and fold.

Several targets stand between the features and `TARGET`, which then holds the combination that the partition splits by.
"""

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_inlined, compile_strict, float_to_bits
from streamsvm._utils.simd import prefetch_line
from streamsvm._utils.sorting import argsort_hashes

TARGET, WEIGHT, FOLD = -3, -2, -1
EXTRA_COLUMNS = 3
N_FOLDS = 5
VALIDATION_FOLD = N_FOLDS  # of the rows of `X_val`, which are never trained on
_MAX_UNCAPPED_RATIO = 4.0
_PREFETCH_ROWS = 16


def count_extra_columns(target_count: int) -> int:
    return EXTRA_COLUMNS + (target_count if target_count > 1 else 0)


def get_features(rows: np.ndarray, target_count: int) -> np.ndarray:
    return rows[:, : -count_extra_columns(target_count)]


def get_targets(rows: np.ndarray, target_count: int) -> np.ndarray:
    """Return a view of the target, which is a matrix if there are several."""
    return rows[:, TARGET - target_count : TARGET] if target_count > 1 else rows[:, TARGET]


@compile_strict
def mix_hash(state: u64, value: u64) -> u64:
    state = (state ^ value) * u64(0x9E3779B97F4A7C15)
    return state ^ (state >> u64(29))


@compile_strict
def _hash_rows(rows: np.ndarray, feature_count: int, seed: int, keys: np.ndarray) -> None:
    """The high half of a hash depends on the features alone, and the low half also on the target and the fold."""
    for i in range(len(rows)):
        state = u64(seed)
        for k in range(feature_count):
            state = mix_hash(state, u64(np.uint32(float_to_bits(rows[i, k]))))
        state = mix_hash(state, u64(1))
        last = mix_hash(state, u64(np.uint32(float_to_bits(rows[i, min(feature_count, rows.shape[1] - 1)]))))
        if feature_count < rows.shape[1]:
            last = mix_hash(last, u64(np.uint32(rows[i, FOLD])))
        keys[i] = (state & u64(0xFFFFFFFF00000000)) | (last >> u64(32))


def _compute_row_hashes(rows: np.ndarray, feature_count: int, seed: int) -> np.ndarray:
    keys = np.empty(len(rows), u64)
    _hash_rows(rows, feature_count, seed, keys)
    return keys


def hash_features(features: np.ndarray) -> np.ndarray:
    return _compute_row_hashes(np.ascontiguousarray(features), features.shape[1], 0) >> u64(32)


def hash_points(rows: np.ndarray) -> np.ndarray:
    """Hash the features of training rows."""
    return _compute_row_hashes(rows, rows.shape[1] - EXTRA_COLUMNS, 0) >> u64(32)


def cap_point_weights(weights: np.ndarray, points: np.ndarray, class_codes: np.ndarray | None) -> np.ndarray:
    """Scale the √n heaviest points down to the weight of the next, so that no few points decide an estimate.

    Equal rows of `points`, which holds features or their hashes, are adjacent and form a point, within which the ratios
    of weights stay. Weights count relative to their class's median, so that the weights of a rare class stay too.
    """
    weights = weights.astype(np.float64)
    if weights.max() <= _MAX_UNCAPPED_RATIO * weights.min():
        return weights
    codes = np.zeros(len(weights), np.intp) if class_codes is None else class_codes.astype(np.intp)
    point_of_row = np.cumsum(np.append(False, (points[1:] != points[:-1]).reshape(len(points) - 1, -1).any(axis=1)))
    totals = np.bincount(point_of_row, weights / compute_class_medians(weights, codes)[codes])
    cap = max(float(np.sort(totals)[-int(np.sqrt(len(totals)))]), _MAX_UNCAPPED_RATIO)
    return weights * np.minimum(cap / totals, 1)[point_of_row]


def compute_class_medians(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The `values` are positive, so that their bits are in the same order. Medians have float32's precision."""
    counts, keys = np.bincount(codes), codes.astype(np.int64) << 32 | values.astype(np.float32).view(np.uint32)
    keys.sort()
    medians = keys[np.cumsum(counts) - counts // 2 - 1].astype(np.uint32).view(np.float32)
    return np.maximum(medians, np.finfo(np.float32).tiny)


@compile_inlined
def prefetch_row(rows: np.ndarray, indices: np.ndarray, position: int) -> None:
    """Start loading the row that a loop over `indices` will need soon."""
    start = np.int64(indices[min(position + _PREFETCH_ROWS, len(indices) - 1)]) * rows.shape[1]
    prefetch_line(rows, start)
    prefetch_line(rows, start + rows.shape[1] - 1)


@compile_strict
def _merge_duplicates(rows: np.ndarray, order: np.ndarray, out: np.ndarray) -> int:
    count, weight, width = 0, 0.0, rows.shape[1]
    for position in range(len(order)):
        prefetch_row(rows, order, position)
        i = u64(order[position])
        if rows[i, WEIGHT] == 0:
            continue
        k = 0
        while count > 0 and k <= width + TARGET and rows[i, k] == out[count - 1, k]:
            k += 1
        if k <= width + TARGET or rows[i, FOLD] != out[count - 1, FOLD]:
            for k in range(width):
                out[count, k] = rows[i, k]
            count, weight = count + 1, 0.0
        weight += rows[i, WEIGHT]
        out[count - 1, WEIGHT] = weight
    return count


def deduplicate_and_shuffle_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """The distinct rows of positive weight, in a random order that does not depend on the order given.

    Duplicate rows of one fold are merged and their weights summed. Any prefix of the result is a uniform sample.
    """
    out = np.empty_like(rows)
    return out[
        : _merge_duplicates(rows, argsort_hashes(_compute_row_hashes(rows, rows.shape[1] - EXTRA_COLUMNS, seed)), out)
    ]
