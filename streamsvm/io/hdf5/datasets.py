"""Converting one dataset and its attributes to columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import h5py
import numpy as np

from streamsvm.io.decoding import TextDecoder, build_column
from streamsvm.io.hdf5.fields import Field, MaskedField, get_text_attribute
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import MAX_TARGETS, Column, build_matrix_columns
from streamsvm.io.values import TEXT

PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "valid_range", "valid_min", "valid_max", "_Unsigned")


class Layout(NamedTuple):
    n_rows: int
    columns: Sequence[Column]
    has_names: bool = True
    extra_columns: tuple[Column, ...] = ()
    transposed: bool | None = None  # set if a matrix's default orientation was overridden
    batch_boundaries: np.ndarray = np.empty(0, np.int64)
    matrices: Mapping[str, tuple[Column, ...]] = {}


def is_matrix(node: h5py.HLObject) -> bool:
    """Whether this is a numeric dataset with several rows and several columns."""
    return isinstance(node, h5py.Dataset) and node.ndim == 2 and 1 not in node.shape and _is_numeric(node)


def is_records(node: h5py.HLObject) -> bool:
    return isinstance(node, h5py.Dataset) and node.ndim == 1 and bool(node.dtype.names)


def build_matrix_layout(dataset: h5py.Dataset, path: str, target_length: int | None, options: ReadOptions) -> Layout:
    """R's libraries write either orientation, so the target's length or the training file can override the default."""
    transposed = default = _is_column_major(dataset)
    row_count, column_count = dataset.shape[::-1] if default else dataset.shape
    if target_length is not None:
        transposed ^= row_count != target_length == column_count and (default or column_count > row_count)
    elif options.transposed is not None and dataset.shape[not options.transposed] == options.column_count:
        transposed = options.transposed
    field = Field(path, dataset.shape, transposed)
    template = _describe_dataset(dataset, path, field)
    columns: Sequence[Column] = build_matrix_columns(template, dataset.shape[not transposed])
    if template.is_text or template.error:
        columns = tuple(template._replace(name=column.name, position=column.position) for column in columns)
    return Layout(field.n_rows, columns, has_names=False, transposed=None if transposed == default else transposed)


def build_vector_column(node: h5py.HLObject, path: str, name: str) -> Column | None:
    """Return the node as a single column, if it has the shape of one."""
    if isinstance(node, h5py.Group):
        return _build_vaex_column(node, path, name)
    if (
        not isinstance(node, h5py.Dataset)
        or is_records(node)
        or get_text_attribute(node, "NAME").startswith("This is a netCDF")
    ):
        return None
    if node.ndim == 2 and _holds_characters(node):
        encoding = "utf-16-le" if node.dtype.itemsize == 2 else "utf-8"
        return Column(name, TEXT, Field(path, node.shape, _is_column_major(node)), decode=TextDecoder(encoding))
    if node.ndim == 2 and 1 in node.shape:
        return _describe_dataset(node, name, Field(path, node.shape, transposed=node.shape[1] != 1))._replace(
            position=0
        )
    return _describe_dataset(node, name, Field(path, node.shape)) if node.ndim == 1 else None


def build_target_matrix(dataset: h5py.Dataset, path: str, name: str, row_count: int) -> tuple[Column, ...]:
    """Return the columns name0, name1 and so on of a matrix that has `row_count` rows in either orientation."""
    transposed = _is_column_major(dataset) if len(set(dataset.shape)) == 1 else dataset.shape[1] == row_count
    field, column_count = Field(path, dataset.shape, transposed), dataset.shape[not transposed]
    if field.n_rows != row_count or column_count > MAX_TARGETS:
        return ()
    template = _describe_dataset(dataset, name, field)
    return tuple(template._replace(name=f"{name}{index}", position=index) for index in range(column_count))


def _build_vaex_column(group: h5py.Group, path: str, name: str) -> Column | None:
    if get_text_attribute(group.parent.parent, "type") != "table":
        return None
    if not set(group) <= {"data", "mask"}:
        return Column(name, TEXT, None, error="is in vaex's own layout for text or nulls: export the table as Parquet")
    values, mask = (build_vector_column(group.get(key), f"{path}/{key}", name) for key in ("data", "mask"))
    if values and mask and isinstance(values.field, Field) and isinstance(mask.field, Field):
        return values._replace(field=MaskedField(values.field, mask.field))
    return values


def _describe_dataset(dataset: h5py.Dataset, name: str, field: Field) -> Column:
    column = build_column(name, dataset.dtype, field)
    if "MATLAB_empty" in dataset.attrs:
        return column._replace(error="is an empty MATLAB array")
    if "MATLAB_object_decode" in dataset.attrs or (column.error and "MATLAB_class" in dataset.attrs):
        kind = "complex" if dataset.dtype.names else get_text_attribute(dataset, "MATLAB_class")
        return column._replace(error=f"is a MATLAB {kind} array: save it as a real or a char matrix")
    if packing := [key for key in PACKING_ATTRIBUTES if key in dataset.attrs]:
        return column._replace(error=f"has netCDF's attribute {packing[0]}: read the file with format='netcdf'")
    if isinstance(column.decode, TextDecoder) and "as.na" in dataset.attrs:  # rhdf5
        return column._replace(decode=TextDecoder(missing="NA"))
    units = get_text_attribute(dataset, "units") if column.dtype.kind in "iuf" else ""
    return mask_sentinels(column._replace(units=units), dataset)


def mask_sentinels(column: Column, dataset: h5py.Dataset) -> Column:
    """Mask declared fill values and R's integer NA, which is the lowest value and often has no attribute."""
    if column.dtype.kind not in "iuf" or column.decode:
        return column
    arrays = [np.ravel(dataset.attrs.get(key, [])) for key in ("_FillValue", "missing_value")]
    sentinels = [value for array in arrays if array.dtype.kind in "iuf" for value in array.tolist() if value == value]
    if column.dtype == np.int32 or (column.dtype.kind == "i" and "rhdf5-NA.OK" in dataset.attrs):
        sentinels.append(np.iinfo(column.dtype).min)
    return column._replace(missing_markers=column.missing_markers.union(sentinels))


def is_anndata(file: h5py.File) -> bool:
    return all(isinstance(file.get(name), h5py.Group) and "_index" in file[name].attrs for name in ("obs", "var"))


def _is_column_major(dataset: h5py.Dataset) -> bool:
    """MATLAB and R write the columns of a matrix as HDF5's rows, except in AnnData's layout."""
    return "MATLAB_class" in dataset.attrs or ("rhdf5-NA.OK" in dataset.attrs and not is_anndata(dataset.file))


def _holds_characters(dataset: h5py.Dataset) -> bool:
    return get_text_attribute(dataset, "MATLAB_class") == "char" or dataset.dtype == "S1"


def _is_numeric(dataset: h5py.Dataset) -> bool:
    return dataset.dtype.kind in "biuf" and not _holds_characters(dataset)
