"""The rows that a source yields."""

from typing import Any, NamedTuple

import numpy as np


class Chunk(NamedTuple):
    """Consecutive rows, encoded as a schema specifies."""

    features: Any  # C-contiguous floats, with NaN for missing values and codes for categories; or a CSR array
    targets: np.ndarray  # (rows, outputs); text labels are codes, with -1 for missing
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # a uint64 hash of each row's group

    @property
    def row_count(self) -> int:
        return len(self.targets)

    def select_rows(self, rows: Any) -> Chunk:
        """`rows` is a slice, a mask or indices."""
        return Chunk._make(None if array is None else array[rows] for array in self)


class EstimatorArrays(NamedTuple):
    """Consecutive rows, as the arguments of scikit-learn's `fit`."""

    X: np.ndarray
    y: np.ndarray | None
    sample_weight: np.ndarray | None
