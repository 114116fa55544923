"""Sparse matrices as fields of a table. Their batches are CSR arrays, of a bounded number of stored values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamsvm.io.table import Batch, Column, MatrixColumns
from streamsvm.io.values import mask_markers
from streamsvm.model.schema import MAX_SPARSE_COLUMNS

MAX_BATCH_VALUES = 1 << 19


def is_sparse_matrix(X: object) -> bool:
    """Like `scipy.sparse.issparse`, without the import."""
    return hasattr(type(X), "tocsr")


def convert_to_dense(matrix: Any) -> np.ndarray:
    """The decoder of every sparse column."""
    return matrix.toarray()


def check_sparse_column_count(column_count: int, name: str) -> None:
    if column_count > MAX_SPARSE_COLUMNS:
        raise ValueError(f"{name} has {column_count:,} sparse columns, and the limit is {MAX_SPARSE_COLUMNS:,}")


def build_sparse_columns(field: Any, column_count: int, dtype: np.dtype, name: str) -> MatrixColumns:
    check_sparse_column_count(column_count, name)
    return MatrixColumns(Column("", dtype, field, decode=convert_to_dense), column_count)


def find_batch_boundaries(row_offsets: np.ndarray) -> np.ndarray:
    """Return the rows at which the count of stored values passes a multiple of `MAX_BATCH_VALUES`."""
    limits = np.arange(int(row_offsets[0]) + MAX_BATCH_VALUES, int(row_offsets[-1]), MAX_BATCH_VALUES)
    return np.searchsorted(row_offsets, limits)


def is_sparse_field(columns: Sequence[Column]) -> bool:
    """Whether all `columns` belong to one sparse matrix."""
    columns = columns[:1] if isinstance(columns, MatrixColumns) else columns
    return all(column.decode is convert_to_dense and column.field == columns[0].field for column in columns)


def extract_sparse_matrix(columns: Sequence[Column], batch: Batch) -> Any:
    """Return the `columns` of a sparse field."""
    matrix = batch[columns[0].field]
    if markers := columns[0].missing_markers:
        matrix = matrix.copy()
        matrix.data = np.ma.filled(mask_markers(matrix.data, markers), 0)  # type: ignore[arg-type]
    return matrix if isinstance(columns, MatrixColumns) else matrix[:, [column.position for column in columns]]


def normalize_sparse_rows(matrix: Any) -> Any:
    """Return a float64 CSR copy with sorted, distinct indices. Zeros and missing values are not stored."""
    from scipy.sparse import csr_array  # deferred, as above

    matrix = csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    values = matrix.data.astype(np.float64, copy=False)
    values[np.isnan(values)] = 0
    indices = (array.astype(np.int32, copy=False) for array in (matrix.indices, matrix.indptr))
    matrix = csr_array((values, *indices), matrix.shape)
    matrix.eliminate_zeros()
    return matrix
