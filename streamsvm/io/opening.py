"""Converting what a user passes to a source."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm.io.memory import build_memory_table
from streamsvm.io.netcdf import XarrayTable, is_xarray_dataset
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
) -> Source:
    """Open data for reading in chunks.

    Parameters
    ----------
    path : str, Path, list of these, data frame, dict or xarray.Dataset
        Files, glob patterns or a directory of Parquet files, whose rows are concatenated, or data in memory.
    X : str, optional
        The matrix, table or group inside an HDF5 or netCDF file. Required only if there are several.
    y : str, int, Path or array-like, optional
        The target: a column's name or position, a dataset, a .npy file or an array. By default a file's "y".
    columns : list of str or int, optional
        The features. By default all columns but the target and the weights.
    sample_weight : str, int, Path or array-like, optional
        The rows' weights, specified as `y` is.
    exclude : list of str or int, default=()
        Columns that are not features, such as an id.
    format : {"csv", "libsvm", "parquet", "hdf5", "netcdf", "npy"}, optional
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
        The spellings of a missing value in text, in place of the usual ones.
    text_columns : list of str or int, default=()
        CSV columns to read as categories even if they look like numbers or dates.
    zero_based : bool, optional
        Whether a LIBSVM file's indices start at 0. By default as in training, or true if index 0 occurs.
    allow_fill_rows : bool, default=False
        Accept an HDF5 file that ends in 100 or more rows of fill values, which usually means that it is unfinished.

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
    return _create_source(path, y, sample_weight, roles, options, None, isinstance(path, PathLike | list | tuple))


def convert_to_source(
    X: Any, y: Any = None, sample_weight: Any = None, *, need_target: bool, model: ModelInputs | None = None
) -> Source:
    """Return a source for any input of an estimator's method, read as `model` expects."""
    is_labelled = need_target or y is not None
    roles = replace(X.roles if isinstance(X, Source) else Roles(), reads_targets=is_labelled, reads_weights=is_labelled)
    if isinstance(X, Source):
        source = _apply_roles(X, y, sample_weight, roles, model)
    else:
        options = ReadOptions().apply_schema(model.schema) if model else ReadOptions()
        source = _create_source(X, y, sample_weight, roles, options, model, is_path_input(X, need_target))
    if need_target and not source.has_target:
        names = format_names(source.parts[0].table.column_by_name)
        stored = f" (in training, {model.schema.target!r})" if model and model.schema.target is not None else ""
        advice = f" Name the target of {source.name} with y={stored}; it holds: {names}" if source.paths else ""
        raise ValueError(f"This estimator requires y to be passed, but the target y is None.{advice}")
    return source


def is_path_input(X: object, need_target: bool) -> bool:
    """Whether X names files. At prediction a list of `str` is a row, which may come from an untrusted client."""
    if isinstance(X, list | tuple):
        return bool(X) and all(isinstance(item, PathLike if need_target else os.PathLike) for item in X)
    return isinstance(X, PathLike)


def _create_source(
    data: Any, y: Any, weight: Any, roles: Roles, options: ReadOptions, model: ModelInputs | None, is_path: bool
) -> Source:
    options = replace(options, target=y if _is_key(y, True) and isinstance(y, str) else None)
    tables: list[Table]
    if is_path:
        from streamsvm.io.formats import open_tables  # deferred: rows in memory need no file reader

        tables = open_tables(_convert_to_tuple(data), options)
    elif is_xarray_dataset(data):
        tables = [XarrayTable(data, options)]
    else:
        tables = [build_memory_table(data, model and model.schema)]
    return _apply_roles(Source(tuple(Part(table, ()) for table in tables), options=options), y, weight, roles, model)


def _apply_roles(source: Source, y: Any, weight: Any, roles: Roles, model: ModelInputs | None) -> Source:
    if y is not None:
        source, targets = _resolve_columns(source, y, "y")
        roles = replace(roles, targets=targets)
    if weight is not None:
        source, (weight,) = _resolve_columns(source, weight, "sample_weight")
        roles = replace(roles, weight=weight)
    if roles.targets and isinstance(roles.targets[0], str):
        source = replace(source, options=replace(source.options, target=roles.targets[0]))
    assigned = source.assign_roles(roles, model)
    if assigned.selection and assigned.table_row_count != source.table_row_count:
        raise ValueError(f"y={y!r} changes the rows of {source.name}: pass it to open_source, before the split")
    shape = (assigned.n_rows, assigned.n_features)
    for count, unit in zip(shape, ("sample(s)", "feature(s)"), strict=True):
        if not count:
            detail = f" {source.name} is empty." if source.paths and unit == "sample(s)" else ""
            raise ValueError(f"Found array with 0 {unit} (shape={shape}) while a minimum of 1 is required.{detail}")
    return assigned


def _resolve_columns(source: Source, value: Any, role: str) -> tuple[Source, tuple[Key | Column, ...]]:
    """Convert the argument `role` to columns. An array may omit the empty rows, which the returned source drops."""
    if _is_key(value, bool(source.paths)):
        return source, (value,)
    if isinstance(value, PathLike):
        return source, _open_external_columns(value, source, role)
    if hasattr(value, "__len__") and len(value) == (non_empty := source.drop_empty_rows()).n_rows:
        source = non_empty
    return source, source.build_external_columns(value, role)


def _convert_to_tuple(items: Any) -> tuple:
    return (items,) if isinstance(items, PathLike | int) else tuple(items)


def _is_key(value: Any, allow_index: bool) -> bool:
    if isinstance(value, str):
        return not value.lower().endswith(".npy")
    return isinstance(value, int | np.integer) and allow_index


def _open_external_columns(path: PathLike, source: Source, label: str) -> tuple[Column, ...]:
    from streamsvm.io.formats import open_tables  # deferred: rows in memory need no file reader

    table, *others = open_tables([Path(path)], ReadOptions())
    row_count = source.table_row_count
    if others or not isinstance(table, RandomAccessTable) or len(table.columns) != 1 or table.n_rows != row_count:
        raise ValueError(
            f"{label} must be a .npy file with one value for each of the {row_count} rows of "
            f"{source.name}; {table.name} has {table.n_rows} rows and {len(table.columns)} columns"
        )
    return list_external_columns(table)
