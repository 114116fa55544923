"""Arrays, rows and data frames as tables."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import (
    is_dask_dataframe,
    is_into_dataframe,
    is_into_series,
    is_pandas_like_series,
    is_polars_lazyframe,
)

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.decoding import build_record_columns
from streamsvm.io.sparse import build_sparse_columns, find_batch_boundaries, is_sparse_matrix
from streamsvm.io.table import (
    Column,
    CopyForm,
    RandomAccessTable,
    RowReader,
    build_matrix_columns,
    describe_dtype_error,
)
from streamsvm.io.values import TEXT, Values, apply_mask, convert_coded_objects, convert_objects, is_missing
from streamsvm.model.schema import Schema


class MemoryTable(RandomAccessTable):
    def __init__(self, name: str, row_count: int, has_names: bool, index: Any = None) -> None:
        self.name, self.n_rows, self.has_names, self._index = name, row_count, has_names, index
        self.fields: list = []
        self._vectors: dict[Any, Any] = {}  # by field, as the user passed them

    def add_vector(self, name: str, vector: Any) -> Column:
        """Store a NumPy vector or a narwhals series as a field, and return its column."""
        dtype, error = vector.dtype, None
        try:
            values = convert_series(vector) if isinstance(vector, nw.Series) else _convert_vector(vector)
        except TypeError:  # lists and dictionaries are not hashable
            values, error = np.empty(0, TEXT), "holds objects that are neither numbers nor text"
        self._vectors[len(self.fields)] = vector
        self.fields.append(values)
        return Column(
            name,
            values.dtype,
            len(self.fields) - 1,
            is_categorical=isinstance(dtype, nw.Categorical | nw.Enum),
            time_zone=getattr(dtype, "time_zone", None),
            error=error or describe_dtype_error(values.dtype),
        )

    def get_column(self, name: str) -> Column | None:
        """A pandas index is converted only when it is requested."""
        if name not in self.column_by_name and self._index is not None:
            names = ["index" if level is None else level for level in self._index.names]
            if name in names:
                series = self._index.get_level_values(names.index(name)).to_series()
                self.column_by_name[name] = self.add_vector(name, nw.from_native(series, series_only=True))
        return super().get_column(name)

    def read_exactly(self, column: Column, form: CopyForm) -> Column:
        if (vector := self._vectors.get(column.field)) is None:
            return column
        is_series = isinstance(vector, nw.Series)
        if form is CopyForm.ARROW and (is_series or vector.dtype == TEXT):
            pa = import_optional("pyarrow")
            with suppress(pa.ArrowException, OverflowError):  # objects of several types are copied as converted
                array = vector.to_arrow() if is_series else pa.array(vector, from_pandas=True)
                self.fields.append(array)
                arrow_field = pa.field(column.name, array.type)
                return column._replace(field=len(self.fields) - 1, arrow_field=arrow_field, error=None)
        if not column.is_text and (_holds_objects(vector) if is_series else vector.dtype == TEXT):
            items = vector.to_list() if is_series else vector.tolist()
            is_rounded = column.dtype.kind == "f" and any(
                isinstance(item, Decimal) or (isinstance(item, int) and abs(item) > 2**53) for item in items
            )
            if is_rounded or form is CopyForm.TEXT:
                texts = [None if is_missing(item) else str(item) for item in items]
                return self.add_vector(column.name, np.array(texts, TEXT))
        return column

    def open_reader(self, fields: Collection[Any]) -> AbstractContextManager[RowReader]:
        return nullcontext(lambda start, stop: {field: self.fields[field][start:stop] for field in fields})


def is_frame(X: object) -> bool:
    """Whether X is an eager data frame or Arrow table."""
    return is_into_dataframe(X)


def is_arrow_stream(X: object) -> bool:
    """Whether X is a lazy frame, a DuckDB relation or another producer of Arrow batches."""
    has_stream = hasattr(type(X), "__arrow_c_stream__") and not is_frame(X) and not is_into_series(X)
    return has_stream or is_polars_lazyframe(X) or is_dask_dataframe(X)


def has_named_columns(X: object) -> bool:
    return hasattr(type(X), "columns") or is_arrow_stream(X) or (isinstance(X, np.ndarray) and bool(X.dtype.names))


def get_row_cells(X: Any, schema: Schema) -> Mapping | Sequence | None:
    """Return X as a mapping or a list if it is a single row: a dict of scalars, a pandas Series or a flat list."""
    if is_pandas_like_series(X):
        if not X.index.is_unique:
            return None
        if all(isinstance(name, str) for name in X.index) and (schema.names or len(X) == schema.n_features):
            return dict(X.items())
        X = None if schema.names else X.tolist()
    if isinstance(X, Mapping):
        return X if any(map(_is_scalar, X.values())) else None
    is_row = isinstance(X, list | tuple) and len(X) == schema.n_features > 1 and all(map(_is_scalar, X))
    return X if is_row else None


def is_record_list(X: Any) -> bool:
    return isinstance(X, list | tuple) and bool(X) and all(isinstance(row, Mapping) for row in X)


def build_memory_table(X: Any, schema: Schema | None = None) -> MemoryTable:
    """Convert a frame, a dict of columns, a list of rows or a matrix. With a model's `schema`, also a single row."""
    if is_sparse_matrix(X):
        return _build_sparse_table(X)
    if schema and (row := get_row_cells(X, schema)) is not None:
        X = [row]
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        return _build_table(frame.columns, list(frame.iter_columns()), len(frame), nw.maybe_get_index(frame))
    if isinstance(X, np.ndarray) and X.dtype.names:
        records = np.atleast_1d(X)
        columns = build_record_columns(X.dtype, 0)
        vectors = [column._replace(decode=None).extract_values({0: records}) for column in columns]
        return _build_table(
            [column.name for column in columns], [_convert_to_vector(v, "X") for v in vectors], len(records)
        )
    if is_record_list(X):
        names = dict.fromkeys(name for row in X for name in row)
        X = {name: np.fromiter((row.get(name) for row in X), object, len(X)) for name in names}
    if isinstance(X, Mapping):
        vectors = [_convert_to_vector(values, repr(name)) for name, values in X.items()]
        if len(lengths := {len(vector) for vector in vectors}) > 1:
            raise ValueError(f"The columns of X have different lengths: {sorted(lengths)}")
        return _build_table(list(X), vectors, max(lengths, default=0))
    if has_named_columns(X):
        raise TypeError(
            f"X is a {type(X).__name__}, whose column names would be lost: convert it to Arrow, or pass a file"
        )
    matrix = convert_to_matrix(X)
    if matrix.ndim != 2:
        raise ValueError(
            f"Expected 2D array, got {matrix.ndim}D array instead. Reshape your data with X.reshape(-1, 1) if it has "
            "a single feature, or X.reshape(1, -1) if it is a single sample. "
            "To read a list of files, pass Path objects or use open_source."
        )
    if matrix.dtype.kind not in "biuf" or isinstance(matrix, np.ma.MaskedArray):
        return _build_table(range(matrix.shape[1]), list(matrix.T), len(matrix))
    table = MemoryTable("X", len(matrix), has_names=False)
    table.fields, table.columns = [matrix], build_matrix_columns(Column("", matrix.dtype, 0), matrix.shape[1])
    return table


def _build_sparse_table(X: Any) -> MemoryTable:
    """A CSR input is not copied. A 1-D array is a single row."""
    from scipy.sparse import csr_array  # deferred: dense data needs no SciPy

    if X.ndim > 2 or X.dtype.kind not in "biuf":
        raise ValueError(f"A sparse X must be a matrix of real numbers; got shape {X.shape} and dtype {X.dtype}")
    columns = build_sparse_columns(0, X.shape[-1], X.dtype, "X")
    matrix = csr_array(X if X.ndim == 2 else X.reshape(1, -1))
    table = MemoryTable("X", matrix.shape[0], has_names=False)
    table.fields, table.columns, table.batch_boundaries = [matrix], columns, find_batch_boundaries(matrix.indptr)
    return table


def convert_to_matrix(X: Any) -> np.ndarray:
    """Convert X to an array without coercing the mixed cells of a list to text or to durations."""
    if isinstance(X, np.ma.MaskedArray):
        return X
    matrix = np.asarray(X)
    return np.array(X, object) if isinstance(X, list | tuple) and matrix.dtype.kind not in "biufc" else matrix


def get_shape(values: Any) -> tuple[int, ...]:
    return values.shape if hasattr(values, "shape") else np.asarray(values).shape


def build_role_table(values: Any, role: str) -> MemoryTable:
    """Convert the argument `role` to a table. Only y may have several columns."""
    if role == "y" and len(shape := get_shape(values)) == 2 and shape[1] > 1:
        return build_memory_table(values)
    name, vector = getattr(values, "name", None), _convert_to_vector(values, role)
    table = MemoryTable(role, len(vector), has_names=True)
    table.columns = (table.add_vector(name if isinstance(name, str) and name else role, vector),)
    return table


def _build_table(names: Sequence, vectors: list, row_count: int, index: Any = None) -> MemoryTable:
    name_types = {isinstance(name, str) for name in names}
    if len(name_types) > 1:
        raise TypeError("Columns are matched by name, so all names must be text, or none: use X.rename(columns=str)")
    table = MemoryTable("X", row_count, name_types != {False}, index)
    names = names if table.has_names else [f"x{position}" for position in range(len(names))]
    table.columns = tuple(map(table.add_vector, names, vectors, strict=True))
    return table


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def _convert_to_vector(vector: Any, label: str) -> Any:
    if is_into_series(vector):
        return nw.from_native(vector, series_only=True)
    array = convert_to_matrix(vector)
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"{label} should be a 1d array, got an array of shape {array.shape} instead.")
    return array


def _convert_vector(vector: np.ndarray) -> Values:
    return convert_objects(vector) if vector.dtype.kind in "OSUT" else vector


def _holds_objects(series: nw.Series) -> bool:
    """Whether NumPy has no type for its values."""
    dtype = series.dtype
    is_number = (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)) or dtype.is_float()
    return not is_number and not isinstance(dtype, nw.Boolean | nw.Datetime | nw.Duration)


def convert_series(series: nw.Series) -> Values:
    native, dtype = series.to_native(), series.dtype
    if isinstance(getattr(native, "dtype", None), np.dtype) and native.dtype.kind in "biuf":  # it has no null mask
        return native.to_numpy()
    if dtype.is_nested():
        raise TypeError(dtype)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if _holds_objects(series):
        if series.implementation.is_pandas() and series.to_native().dtype != object:
            codes, items = series.to_native().factorize()  # creates no object for each row
            return convert_coded_objects(codes.astype(np.int32), items.tolist())
        return convert_objects(series)
    if not series.null_count():
        return _convert_vector(series.to_numpy())
    # With nulls, each library would convert integers to floats or to objects.
    is_null, present = series.is_null().to_numpy(), _convert_vector(series.drop_nulls().to_numpy())
    values = np.zeros(len(series), present.dtype)
    values[~is_null] = present
    return apply_mask(values, is_null)
