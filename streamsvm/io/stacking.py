"""Stacking column vectors into a C-contiguous matrix, which dominates a pass over a columnar format."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

_TILE_BYTES = 1 << 19  # NumPy copies in tiles that fit the CPU's cache
_MIN_TILE_ROWS = 1024
_MIN_COMPILED_VALUES = 1 << 19
_GROUP_SIZE = 8
_MIN_ADJACENT_COLUMNS = 4


def stack_columns(vectors: list[np.ndarray], dtype: Any) -> np.ndarray:
    X = np.empty((len(vectors[0]), len(vectors)), dtype)
    is_large = X.size >= _MIN_COMPILED_VALUES and len(X) >= _MIN_TILE_ROWS and len(vectors) >= _GROUP_SIZE
    if is_large and all(vector.flags.c_contiguous and vector.dtype == dtype for vector in vectors):
        from streamsvm.io.transposition import interleave_vectors  # deferred: it imports numba

        # All vectors get one numba type. The last group overlaps the previous one, so one signature suffices.
        for start in (*range(0, len(vectors) - _GROUP_SIZE, _GROUP_SIZE), len(vectors) - _GROUP_SIZE):
            group = (np.require(vector, dtype, "A") for vector in vectors[start : start + _GROUP_SIZE])
            interleave_vectors(tuple(as_strided(vector, writeable=False) for vector in group), X, start)
        return X
    groups, tile_size = _group_adjacent_vectors(vectors), max(_MIN_TILE_ROWS, _TILE_BYTES // X.strides[0])
    for start in range(0, len(X), tile_size):
        for indices, values in groups:
            X[start : start + tile_size, indices] = values[start : start + tile_size]
    return X


def _group_adjacent_vectors(vectors: list[np.ndarray]) -> list[tuple[int | slice, np.ndarray]]:
    """View columns that are adjacent in memory as one matrix, which is copied much faster."""
    if len(vectors[0]) < _MIN_TILE_ROWS or all(vector.flags.c_contiguous for vector in vectors):
        return list(enumerate(vectors))

    def get_layout(index: int) -> tuple:
        vector = vectors[index]
        return vector.ctypes.data - index * vector.itemsize, vector.dtype, vector.strides

    groups: list[tuple[int | slice, np.ndarray]] = []
    for _, members in groupby(range(len(vectors)), get_layout):
        indices = list(members)
        vector = vectors[indices[0]]
        if len(indices) < _MIN_ADJACENT_COLUMNS:
            groups += [(index, vectors[index]) for index in indices]
        else:
            shape, strides = (len(vector), len(indices)), (vector.strides[0], vector.itemsize)
            groups.append((slice(indices[0], indices[-1] + 1), as_strided(vector, shape, strides, writeable=False)))
    return groups
