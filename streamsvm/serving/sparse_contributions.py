"""Contributions of wide sparse rows, whose model sees only the coordinates of their projection."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array, hstack, vstack

from streamsvm.io import Source
from streamsvm.serving.methods import ModelMethods
from streamsvm.serving.streaming import infer_in_threads

_BLOCK_ROWS = 4096


def compute_sparse_contributions(methods: ModelMethods, source: Source, thread_count: int) -> Any:
    """Return a sparse array of the input columns and the base value, or a list with one for each output."""
    projection: Any = methods.model.schema.projection
    blocks = []
    for chunk in source.iter_sparse_blocks(_BLOCK_ROWS):
        dense = infer_in_threads(methods.predict_contributions, projection.project_rows(chunk.features), thread_count)
        outputs = dense.reshape(len(dense), -1, dense.shape[-1]).transpose(1, 0, 2)
        blocks.append([_distribute_contributions(projection, chunk.features, output) for output in outputs])
    arrays = [vstack(parts, "csr") for parts in zip(*blocks, strict=True)]
    return arrays if dense.ndim == 3 else arrays[0]


def _distribute_contributions(projection: Any, X: Any, contributions: np.ndarray) -> Any:
    """A coordinate is a sum of terms. Each gets its size times the slope that fits the coordinate's contribution.

    What a coordinate would contribute without any term joins the base value, so the row's total stays the same.
    """
    count, entries = len(projection.offsets), coo_array(X[:, projection.columns])
    terms = (entries.data * projection.column_factors[entries.col])[:, None] * projection.weights[entries.col]
    deviations = projection.project_rows(X)[:, :count]  # from their mean in training, which is 0
    slopes = contributions[:, :count] * deviations / (np.square(deviations) + np.square(projection.offsets) + 1e-300)
    shares = csr_array(
        ((terms * slopes[entries.row]).sum(axis=1), (entries.row, projection.columns[entries.col])), X.shape
    )
    rows, columns = np.indices((X.shape[0], len(projection.copied_columns))).reshape(2, -1)
    shares += csr_array((contributions[:, count:-1].ravel(), (rows, projection.copied_columns[columns])), X.shape)
    return hstack([shares, csr_array((contributions.sum(axis=1) - shares.sum(axis=1))[:, None])], "csr")
