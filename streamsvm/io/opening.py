"""Converting what a user passes to a source."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamsvm.io.grids.stores import is_xarray_dataset, open_dataset_table
from streamsvm.io.memory import build_memory_table, is_arrow_stream
from streamsvm.io.options import Key, ReadOptions
from streamsvm.io.paths import PathLike
from streamsvm.io.roles import ModelInputs, Part, Roles, list_external_columns
from streamsvm.io.source import Source
from streamsvm.io.table import Column, RandomAccessTable, Table, format_names


def open_source(
    path: Any,
    X: str | None = None,
    y: Any = None,
    columns: Sequence[Key] | None = None,
    sample_weight: Any = None,
    *,
    exposure: Any = None,
    exclude: Sequence[Key] = (),
    format: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    date_format: str | None = None,
    encoding: str = "utf-8",
    na_values: Sequence[str] | None = None,
    text_columns: Sequence[Key] = (),
    zero_based: bool | None = None,
    allow_fill_rows: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Source:
    """Open data for reading in chunks.

    Parameters
    ----------
    path : str, Path, list of these, data frame, lazy frame, dict or xarray.Dataset
        Files, URLs, glob patterns or a directory of Parquet files, whose rows are concatenated, or data in memory.
    X : str, optional
        The matrix, table, group or tree inside an HDF5, netCDF, Zarr or ROOT file. Required only if there are several.
    y : str, int, Path or array-like, optional
        The target: a column's name or position, a dataset, a .npy file or an array. By default a file's "y".
    columns : list of str or int, optional
        The features. By default all columns but the target and the weights.
    sample_weight : str, int, Path or array-like, optional
        The rows' weights, specified as `y` is.
    exposure : str, int, Path or array-like, optional
        The rows' exposures, such as policy years, for a `y` of counts or amounts. The target is then ``y / exposure``,
        and the exposure multiplies the weight. A model stores the column, and applies it to later labelled data.
    exclude : list of str or int, default=()
        Columns that are not features, such as an id.
    format : {"csv", "libsvm", "parquet", "hdf5", "netcdf", "zarr", "root", "npy"}, optional
        By default the file's signature or extension selects the reader.
    header : bool, optional
        Whether a CSV file has a row of names. By default detected.
    delimiter : str, optional
        The separator of CSV cells; " " stands for any run of whitespace. By default detected.
    decimal, thousands : str, optional
        The decimal mark and the thousands separator of numbers in text. By default detected where unambiguous.
    date_format : str, optional
        A `datetime.strptime` format for dates in text, such as "%d/%m/%Y".
    encoding : str, default="utf-8"
        The Python codec of a CSV file.
    na_values : list of str, optional
        The texts and numbers that stand for a missing value in any format, in place of CSV's usual spellings.
    text_columns : list of str or int, default=()
        CSV columns to read as categories even if they look like numbers or dates.
    zero_based : bool, optional
        Whether a LIBSVM file's indices start at 0. By default as in training, or true if index 0 occurs.
    allow_fill_rows : bool, default=False
        Accept an HDF5 file that ends in 100 or more rows of fill values, which usually means that it is unfinished.
    storage_options : dict, optional
        Arguments for the fsspec file system of a URL, such as credentials. They are never stored.

    Returns
    -------
    Source
        Accepted wherever an estimator takes `X`. It has the methods `split`, `iter_chunks` and `read_y`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from streamsvm import open_source
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "people.csv")
    ...     _ = path.write_text("id,age,income\\n1,30,2.5\\n2,41,3.5\\n")
    ...     source = open_source(path, y="income", exclude=["id"])
    ...     source.feature_names, source.read_y().tolist()
    (('age',), [2.5, 3.5])
    """
    options = ReadOptions(
        X=X,
        format=format,
        header=header,
        delimiter=delimiter,
        decimal=decimal,
        thousands=thousands,
        date_format=date_format,
        encoding=encoding,
        na_values=None if na_values is None else tuple(map(str, _convert_to_tuple(na_values))),
        text_columns=_convert_to_tuple(text_columns),
        zero_based=zero_based,
        allow_fill_rows=allow_fill_rows,
    )
    roles = Roles(None if columns is None else _convert_to_tuple(columns), _convert_to_tuple(exclude))
    source = _open_rows(
        path, isinstance(path, PathLike | list | tuple), _apply_target(options, y), None, storage_options
    )
    if exposure is not None:
        source, (exposure,) = _resolve_columns(source, exposure, "exposure")
    return _apply_roles(source, y, sample_weight, replace(roles, exposure=exposure), None)


def convert_to_source(
    X: Any, y: Any = None, sample_weight: Any = None, *, need_target: bool, model: ModelInputs | None = None
) -> Source:
    """Return a source for any input of an estimator's method, read as `model` expects."""
    is_labelled = need_target or y is not None
    roles = replace(X.roles if isinstance(X, Source) else Roles(), reads_targets=is_labelled, reads_weights=is_labelled)
    if not isinstance(X, Source):
        options = _apply_target(ReadOptions().apply_schema(model.schema) if model else ReadOptions(), y)
        X = _open_rows(X, is_path_input(X, need_target), options, model)
    source = _apply_roles(X, y, sample_weight, roles, model)
    if need_target and not source.has_target:
        names = format_names(source.parts[0].table.column_by_name)
        stored = f" (in training, {model.schema.target!r})" if model and model.schema.target is not None else ""
        advice = f" Name the target of {source.name} with y={stored}; it holds: {names}" if _is_file(source) else ""
        raise ValueError(f"This estimator requires y to be passed, but the target y is None.{advice}")
    return source


def is_path_input(X: object, need_target: bool) -> bool:
    """Whether X names files. At prediction a list of `str` is a row, which may come from an untrusted client."""
    if isinstance(X, list | tuple):
        return bool(X) and all(isinstance(item, PathLike if need_target else os.PathLike) for item in X)
    return isinstance(X, PathLike)


def _apply_target(options: ReadOptions, y: Any) -> ReadOptions:
    return replace(options, target=y) if isinstance(y, str) and _is_key(y, False) else options


def _open_rows(
    data: Any, is_path: bool, options: ReadOptions, model: ModelInputs | None, storage_options: dict | None = None
) -> Source:
    """Return a source whose columns have no roles yet. The imports are deferred, as rows in memory need none."""
    tables: list[Table]
    if is_path:
        from streamsvm.io.formats import open_tables

        tables = open_tables(_convert_to_tuple(data), options, storage_options)
    elif is_arrow_stream(data):
        from streamsvm.io.streams import StreamTable

        tables = [StreamTable(data)]
    elif is_xarray_dataset(data):
        tables = [open_dataset_table(data, options)]
    else:
        tables = [build_memory_table(data, model and model.schema)]
    return Source(tuple(Part(table, ()) for table in tables), options)


def _is_file(source: Source) -> bool:
    return source.parts[0].table.is_file


def _apply_roles(source: Source, y: Any, weight: Any, roles: Roles, model: ModelInputs | None) -> Source:
    if y is not None:
        source, targets = _resolve_columns(source, y, "y")
        roles = replace(roles, targets=targets)
    if weight is not None:
        source, (weight,) = _resolve_columns(source, weight, "sample_weight")
        roles = replace(roles, weight=weight)
    if roles.targets:
        source = replace(source, options=_apply_target(source.options, roles.targets[0]))
    assigned = source.assign_roles(roles, model)
    if assigned.selection and assigned.table_row_count != source.table_row_count:
        raise ValueError(f"y={y!r} changes the rows of {source.name}: pass it to open_source, before the split")
    shape = (assigned.n_rows, assigned.n_features)
    for count, unit in zip(shape, ("sample(s)", "feature(s)"), strict=True):
        if not count:
            detail = f" {source.name} is empty." if _is_file(source) and unit == "sample(s)" else ""
            raise ValueError(f"Found array with 0 {unit} (shape={shape}) while a minimum of 1 is required.{detail}")
    return assigned


def _resolve_columns(source: Source, value: Any, role: str) -> tuple[Source, tuple[Key | Column, ...]]:
    """Convert the argument `role` to columns. An array may omit the empty rows, which the returned source drops."""
    if _is_key(value, _is_file(source)):
        return source, (value,)
    if isinstance(value, PathLike):
        return source, _open_external_columns(value, source, role)
    if hasattr(value, "__len__") and len(value) == (non_empty := source.drop_skipped_rows()).n_rows:
        source = non_empty
    return source, source.build_external_columns(value, role)


def _convert_to_tuple(items: Any) -> tuple:
    return (items,) if isinstance(items, PathLike | int) else tuple(items)


def _is_key(value: Any, allow_index: bool) -> bool:
    if isinstance(value, str):
        return not value.lower().endswith(".npy")
    return isinstance(value, int | np.integer) and allow_index


def _open_external_columns(path: PathLike, source: Source, label: str) -> tuple[Column, ...]:
    (table, *_), *others = _open_rows(path, True, ReadOptions(), None).parts
    row_count, has_valid_width = source.table_row_count, len(table.columns) == 1 or label == "y"
    if others or not isinstance(table, RandomAccessTable) or not has_valid_width or table.n_rows != row_count:
        raise ValueError(
            f"{label} must be a .npy file with one value for each of the {row_count} rows of "
            f"{source.name}; {table.name} has {table.n_rows} rows and {len(table.columns)} columns"
        )
    return list_external_columns(table)
