"""Binned features, on which a tree assigns many rows to its leaves at once."""

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_inlined, compile_strict
from streamsvm._utils.simd import BYTE_LANES, load_bytes, replace_where_above, store_vector

MAX_BINS = MAX_LEAVES = 256  # both are stored in one byte

SPLIT = np.dtype([("feature", "<u4"), ("leaf", "u1"), ("bin", "u1")], align=True)
"""Split k of a tree moves the rows of `leaf` whose `feature` is above `bin` to the new leaf k. Split 0 is unused."""


def pad_to_blocks(row_count: int) -> int:
    return -(-row_count // BYTE_LANES) * BYTE_LANES


@compile_strict
def fill_bins(edges: np.ndarray, points: np.ndarray, bins: np.ndarray) -> None:
    """Count the edges below each value. `edges` is (features, MAX_BINS), padded with infinity; `bins` is transposed.

    The rows of a block take each step of the binary search together, so that their loads overlap.
    """
    for start in range(0, len(points), BYTE_LANES):
        block = points[start : start + BYTE_LANES]
        for feature in range(len(edges)):
            feature_edges, counts, step = edges[feature], bins[feature][start:], MAX_BINS // 2
            for row in range(len(block)):
                counts[row] = 0
            while step:
                for row in range(len(block) if feature_edges[step - 1] < np.inf else 0):
                    is_above = feature_edges[u64(counts[row]) + u64(step - 1)] < np.float32(block[row, feature])
                    counts[row] += step * is_above
                step //= 2


@compile_inlined
def assign_leaves(bins: np.ndarray, start: int, splits: np.ndarray, leaves: np.ndarray) -> None:
    """Fill `leaves` for one block of rows. Applying every split to a vector of rows is faster than descending."""
    indices = load_bytes(bins, start) & 0
    for new in range(1, len(splits)):
        split = splits[new]
        values = load_bytes(bins, np.int64(split.feature) * bins.shape[1] + start)
        indices = replace_where_above(indices, split.leaf, np.uint8(new), values, split.bin)
    store_vector(leaves, 0, indices)
