"""Tables of results as HDF5, netCDF, Parquet or CSV, written a batch of rows at a time."""

import gzip
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.source import Source
from streamsvm.serving.netcdf_writer import check_netcdf_source, write_netcdf
from streamsvm.serving.results import Batches, ResultColumn, convert_to_storable

FORMULA_PREFIX = r"^(\s*[-=+@]|[\t\r])"
SIGNED_NUMBER = r"^[-+][0-9]+(\.[0-9]+)?$"


class OutputFormat(NamedTuple):
    write_file: Callable[[Path, Batches, Source], None]
    library: str = "h5py"
    check_source: Callable[[Source], None] = lambda source: None


def select_output_format(path: Path) -> OutputFormat:
    for suffix, output_format in OUTPUT_FORMATS.items():
        if path.name.lower().endswith(suffix):
            import_optional(output_format.library, f"Writing {suffix} files")
            return output_format
    raise ValueError(f"Cannot tell which format to write from the name {path}: end it in {', '.join(OUTPUT_FORMATS)}")


def _write_hdf5(path: Path, batches: Batches, source: Source) -> None:
    # Datasets are contiguous because a chunked write to a full disk can crash HDF5.
    with h5py.File(path, "w", locking=False, libver="v108", track_order=True) as file:
        start = 0
        for batch in batches:
            for column in batch:
                _write_hdf5_rows(file, column, start, source.n_rows)
            start += len(batch[0].values)


def _write_hdf5_rows(file: h5py.File, column: ResultColumn, start: int, row_count: int) -> None:
    name, labels = column.name, column.labels
    values, units = convert_to_storable(column.values)
    attributes: dict[str, Any] = {"units": units} if units else {}
    if values.dtype == object:
        values = values.astype(h5py.string_dtype())
    elif isinstance(values, np.ma.MaskedArray):
        if values.dtype == bool:
            raise ValueError(f"HDF5 cannot hold the missing values of Boolean column {name!r}: write Parquet or CSV")
        fill = np.nan if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        attributes["_FillValue"], values = values.dtype.type(fill), values.filled(fill)
    if not start:
        file.create_dataset(name, (row_count, *values.shape[1:]), values.dtype)
        if labels is not None and values.ndim == 2:
            attributes["columns"] = [str(label) for label in labels]
    file[name][start : start + len(values)] = values
    file[name].attrs.update({key: value for key, value in attributes.items() if key not in file[name].attrs})


def _write_parquet(path: Path, batches: Batches, source: Source) -> None:
    with open(path, "wb") as file:
        _write_tables(partial(import_optional("pyarrow.parquet").ParquetWriter, file), map(_build_arrow_table, batches))


def _write_csv(path: Path, batches: Batches, source: Source, opener: Callable = open) -> None:
    tables = (_escape_formulas(_build_arrow_table(batch)) for batch in batches)
    with opener(path, "wb") as file:
        _write_tables(partial(import_optional("pyarrow.csv").CSVWriter, file), tables)


def _write_gzipped_csv(path: Path, batches: Batches, source: Source) -> None:
    with open(path, "wb") as file:  # gzip would record the temporary file's name
        _write_csv(path, batches, source, lambda _, mode: gzip.GzipFile("", mode, 3, file, mtime=0))


def _write_tables(open_writer: Callable, tables: Any) -> None:
    first = next(tables)
    with open_writer(first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _build_arrow_table(batch: list[ResultColumn]) -> Any:
    columns = [column for result in batch for column in result.split_matrix()]
    return import_optional("pyarrow").table(list(map(_build_arrow_array, columns)), [column.name for column in columns])


def _build_arrow_array(column: ResultColumn) -> Any:
    pa, values = import_optional("pyarrow"), column.values
    array = pa.array(values, pa.string() if values.dtype.kind in "OU" else None, from_pandas=True)  # NaN is null
    if not (source_column := column.source_column):
        return array
    if source_column.time_zone and pa.types.is_timestamp(array.type):
        return array.cast(pa.timestamp(array.type.unit, source_column.time_zone))
    if (arrow_type := source_column.arrow_type) is not None:
        return (array.cast(pa.int64()).cast(f"int{arrow_type.bit_width}") if values.dtype.kind == "m" else array).cast(
            arrow_type
        )
    return array.dictionary_encode() if source_column.is_categorical and array.type == pa.string() else array


def _escape_formulas(table: Any) -> Any:
    pa = import_optional("pyarrow")
    columns = [column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column for column in table.columns]
    columns = [_escape_text(column) if column.type == pa.string() else column for column in columns]
    return pa.table(columns, _escape_text(pa.array(table.column_names)).to_pylist())


def _escape_text(text: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    compute = import_optional("pyarrow.compute")
    matches = partial(compute.match_substring_regex, text)
    is_formula = compute.and_not(matches(FORMULA_PREFIX), matches(SIGNED_NUMBER))
    return compute.if_else(is_formula, compute.binary_join_element_wise("'", text, ""), text)


OUTPUT_FORMATS = {
    ".h5": OutputFormat(_write_hdf5),
    ".hdf5": OutputFormat(_write_hdf5),
    ".nc": OutputFormat(write_netcdf, "netCDF4", check_netcdf_source),
    ".parquet": OutputFormat(_write_parquet, "pyarrow"),
    ".csv": OutputFormat(_write_csv, "pyarrow"),
    ".csv.gz": OutputFormat(_write_gzipped_csv, "pyarrow"),
}
