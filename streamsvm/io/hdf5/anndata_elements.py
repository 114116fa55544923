"""AnnData's sparse matrices and data frames, through `anndata.io`."""

from typing import Any, NamedTuple

import h5py
import narwhals as nw
import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.hdf5.datasets import Layout
from streamsvm.io.hdf5.fields import get_text_attribute
from streamsvm.io.hdf5.storage import check_stored
from streamsvm.io.memory import convert_series
from streamsvm.io.sparse import build_sparse_columns, find_batch_boundaries
from streamsvm.io.table import Column, RowReader
from streamsvm.io.values import TEXT, Values


class SparseField(NamedTuple):
    path: str
    n_rows: int
    dtype: np.dtype

    def create_reader(self, file: h5py.File) -> RowReader:
        from scipy.sparse import csr_array  # deferred: dense data needs no SciPy

        matrix = _import_anndata().sparse_dataset(file[self.path])
        if matrix.shape[0] != self.n_rows:
            raise ValueError(f"{file.filename} has changed since it was opened: {self.path} has another shape")

        def read_range(start: int, stop: int) -> Any:
            try:
                rows = matrix[start:stop]
                rows.check_format()  # SciPy's compiled code trusts the indices
            except ValueError as error:
                raise ValueError(f"{file.filename}: rows {start} to {stop} are not valid CSR: {error}") from error
            return csr_array(rows, dtype=self.dtype)

        return read_range


class FrameField(NamedTuple):
    """A column of a data frame. anndata reads it whole."""

    path: str
    name: str
    n_rows: int

    def read_series(self, file: h5py.File) -> nw.Series:
        frame, read_element = file[self.path], _import_anndata().read_elem
        # Before anndata 0.8, the categories are stored beside the column.
        is_old_categorical = "categories" in frame[self.name].attrs
        values = read_element(frame)[self.name] if is_old_categorical else read_element(frame[self.name])
        return nw.from_native(import_optional("pandas").Series(values), series_only=True)

    def create_reader(self, file: h5py.File) -> RowReader:
        values: Values = convert_series(self.read_series(file))
        return lambda start, stop: values[start:stop]


def _import_anndata() -> Any:
    return import_optional("anndata.io", "Reading AnnData")


def is_sparse_group(node: h5py.HLObject) -> bool:
    return isinstance(node, h5py.Group) and ("indptr" in node or "MATLAB_sparse" in node.attrs)


def is_frame_group(node: h5py.HLObject) -> bool:
    return isinstance(node, h5py.Group) and get_text_attribute(node, "encoding-type") == "dataframe"


def build_sparse_layout(group: h5py.Group, path: str) -> Layout:
    label = f"{group.file.filename}: {path}"
    if get_text_attribute(group, "encoding-type") != "csr_matrix":
        raise ValueError(
            f"{label} is a sparse matrix that is not in AnnData's CSR format, so its rows cannot be read in chunks: "
            "save it after adata.X = adata.X.tocsr(), or load it and pass the SciPy array"
        )
    for name in "data", "indices", "indptr":
        check_stored(group[name])
    matrix, offsets = _import_anndata().sparse_dataset(group), group["indptr"][:].astype(np.int64)
    row_count, column_count = matrix.shape
    if len(offsets) != row_count + 1 or (np.diff(offsets, prepend=0, append=len(group["data"])) < 0).any():
        raise ValueError(f"{label} is damaged: indptr must increase from 0 to at most {len(group['data'])}")
    field = SparseField(path, row_count, np.promote_types(matrix.dtype, np.float32))
    columns = build_sparse_columns(field, column_count, field.dtype, label)
    return Layout(row_count, columns, has_names=False, batch_boundaries=find_batch_boundaries(offsets))


def build_frame_layout(group: h5py.Group, path: str) -> Layout:
    """The index is read only on request."""
    index_name = get_text_attribute(group, "_index")
    index = group[index_name]
    row_count, columns = len(index["values"] if isinstance(index, h5py.Group) else index), []
    for name in map(str, group.attrs["column-order"]):
        series = (field := FrameField(path, name, row_count)).read_series(group.file)
        dtype = convert_series(series).dtype
        columns.append(Column(name, dtype, field, is_categorical=isinstance(series.dtype, nw.Categorical | nw.Enum)))
    index_column = Column(index_name, TEXT, FrameField(path, index_name, row_count))
    return Layout(
        row_count, tuple(columns), extra_columns=() if index_name in group.attrs["column-order"] else (index_column,)
    )


def read_index(group: h5py.Group) -> tuple[str, ...]:
    return tuple(map(str, _import_anndata().read_elem(group[get_text_attribute(group, "_index")])))
