"""Converting a few rows for prediction without the overhead of a source."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe

from streamsvm.io.categories import CategoryEncoder
from streamsvm.io.encoding import MIN_ROWS_FOR_MISSING_WARNING
from streamsvm.io.memory import get_row_cells, is_frame
from streamsvm.io.options import ReadOptions
from streamsvm.io.sparse import is_sparse_matrix
from streamsvm.model.schema import Schema

_MAX_ARRAY_ROWS = 1024
_MAX_PYTHON_CELLS = 2048
_NUMBER_TYPES = {float, int, bool, np.bool_, *(np.dtype(code).type for code in "fdbhilqBHILQ")}


class SmallBatchConverter:
    """Converts plain numbers and categories. Any other input is left to a source, which gives the same values."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._names = schema, list(schema.names or ())
        self._encoders = {index: CategoryEncoder(levels) for index, levels in schema.categories.items()}
        self._temporal_indices = frozenset(schema.temporal_kinds or ())
        markers = ReadOptions().apply_schema(schema).missing_numbers
        self._missing_numbers = np.array([*markers, *np.array(markers, np.float32)])

    def convert_rows(self, X: Any) -> np.ndarray | None:
        """Return the matrix that a source would give for X, or None if X needs a source."""
        if self._schema.projection is not None or is_sparse_matrix(X):
            return None
        try:
            matrix = self._convert_to_matrix(X)
        except KeyError, OverflowError, TypeError, ValueError:
            return None
        if len(self._missing_numbers) and np.isin(matrix, self._missing_numbers).any():
            return None
        if any((np.abs(matrix[:, i] - centre) > 180).any() for i, centre in self._schema.longitude_centres.items()):
            return None
        is_large = len(matrix) >= MIN_ROWS_FOR_MISSING_WARNING
        if is_large and np.isnan(matrix.min()) and np.isnan(matrix).mean(axis=0).max() > 0.5:
            return None  # the source decides whether to warn
        return matrix

    def _convert_to_matrix(self, X: Any) -> np.ndarray:
        feature_count = self._schema.n_features
        if type(X) is np.ndarray:
            if X.ndim != 2 or not 0 < len(X) <= _MAX_ARRAY_ROWS or X.shape[1] != feature_count:
                raise TypeError
            if not self._encoders and X.dtype.kind in "biuf":
                return np.ascontiguousarray(X, np.float32 if X.dtype == np.float32 else np.float64)
            rows = X.tolist() if X.size <= _MAX_PYTHON_CELLS and X.dtype.kind in "biufO" else None
        elif type(X) is list and X and type(X[0]) in (list, tuple, dict):
            rows = X
        elif is_pandas_dataframe(X) or is_frame(X):
            rows = self._get_frame_rows(X)
        else:
            rows = [get_row_cells(X, self._schema)]
        if not rows or len(rows) * feature_count > _MAX_PYTHON_CELLS:
            raise TypeError
        return np.array([self._convert_row(row) for row in rows], np.float64)

    def _get_frame_rows(self, X: Any) -> list:
        if X.shape[0] * X.shape[1] > _MAX_PYTHON_CELLS:
            raise TypeError
        if is_pandas_dataframe(X):  # narwhals' rows() is several times slower for pandas
            names, rows = X.columns.tolist(), X.to_numpy(object).tolist()
        else:
            frame = nw.from_native(X, eager_only=True)
            names, rows = frame.columns, frame.rows()
        if not self._names or names == self._names:
            return rows
        if len(set(names)) < len(names):
            raise TypeError
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _convert_row(self, row: Any) -> list:
        if type(row) not in (list, tuple) and isinstance(row, Mapping):
            row = [row[name] for name in self._names]
        if type(row) not in (list, tuple) or len(row) != self._schema.n_features:
            raise TypeError
        cells = list(row)
        for index, cell in enumerate(row):
            if cell is None or (type(cell) is float and cell != cell):
                cells[index] = np.nan
            elif index in self._temporal_indices:
                raise TypeError
            elif encoder := self._encoders.get(index):
                if type(cell) not in ((str,) if encoder.is_text else (float, int, bool)):
                    raise TypeError
                cells[index] = code if (code := encoder.find_code(cell)) >= 0 else np.nan
            elif type(cell) not in _NUMBER_TYPES:
                raise TypeError
        return cells
