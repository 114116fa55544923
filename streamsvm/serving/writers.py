"""Tables of results as HDF5, netCDF, Zarr, Parquet or CSV, written a batch of rows at a time."""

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
from streamsvm.io.table import CopyForm
from streamsvm.serving.grid_writer import check_grid_source, write_netcdf, write_zarr
from streamsvm.serving.results import ArrayEncoder, Batches, ResultColumn

FORMULA_PREFIX = r"^(\s*[-=+@]|[\t\r])"
SIGNED_NUMBER = r"^[-+][0-9.,]*([eE][-+]?[0-9]+)?$"


class OutputFormat(NamedTuple):
    write_file: Callable[[Path, Batches, Source], None]
    libraries: tuple[str, ...] = ()
    copy_form: CopyForm = CopyForm.NUMPY
    check_source: Callable[[Source], None] = lambda source: None


def select_output_format(path: Path) -> OutputFormat:
    for suffix, output_format in OUTPUT_FORMATS.items():
        if path.name.lower().endswith(suffix):
            for library in output_format.libraries:
                import_optional(library, f"Writing {suffix} files")
            return output_format
    raise ValueError(f"Cannot tell which format to write from the name {path}: end it in {', '.join(OUTPUT_FORMATS)}")


def _write_hdf5(path: Path, batches: Batches, source: Source) -> None:
    # Datasets are contiguous because a chunked write to a full disk can crash HDF5.
    with h5py.File(path, "w", locking=False, libver="v108", track_order=True) as file:
        start, encoders = 0, dict[str, ArrayEncoder]()
        for batch in batches:
            for column in batch:
                if not start:
                    encoders[column.name] = ArrayEncoder(column)
                    _create_dataset(file, column, encoders[column.name].dtype, source.n_rows)
                if column.values.dtype == bool and np.ma.is_masked(column.values):
                    raise ValueError(
                        f"HDF5 cannot hold the missing values of Boolean column {column.name!r}: write Parquet"
                    )
                file[column.name][start : start + len(column.values)] = encoders[column.name].encode_values(
                    column.values
                )
            start += len(batch[0].values)
        for name, encoder in encoders.items():
            file[name].attrs.update(encoder.get_attributes("_FillValue"))


def _create_dataset(file: h5py.File, column: ResultColumn, dtype: np.dtype, row_count: int) -> None:
    shape = (row_count, *column.values.shape[1:])
    dataset = file.create_dataset(column.name, shape, h5py.string_dtype() if dtype.kind == "O" else dtype)
    if column.labels is not None and len(shape) == 2:
        dataset.attrs["columns"] = [str(label) for label in column.labels]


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
    pa = import_optional("pyarrow")
    fields, arrays = zip(
        *(_convert_to_arrow(column) for result in batch for column in result.split_matrix()), strict=True
    )
    return pa.table(list(arrays), schema=pa.schema(fields))


def _convert_to_arrow(column: ResultColumn) -> tuple[Any, Any]:
    """Return the Arrow field and array."""
    pa, values, kept = import_optional("pyarrow"), column.values, column.source_column
    if kept and kept.arrow_field is not None:
        return kept.arrow_field, values
    array = pa.array(values, pa.string() if values.dtype.kind in "OU" else None, from_pandas=True)  # NaN is null
    if kept and kept.time_zone and pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp(array.type.unit, kept.time_zone))
    if kept and kept.is_categorical and array.type == pa.string():
        array = array.dictionary_encode()
    return pa.field(column.name, array.type, metadata={"units": kept.units} if kept and kept.units else None), array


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
    ".nc": OutputFormat(write_netcdf, ("netCDF4", "xarray"), check_source=check_grid_source),
    ".zarr": OutputFormat(write_zarr, ("zarr", "xarray"), check_source=check_grid_source),
    ".parquet": OutputFormat(_write_parquet, ("pyarrow",), CopyForm.ARROW),
    ".csv": OutputFormat(_write_csv, ("pyarrow",), CopyForm.TEXT),
    ".csv.gz": OutputFormat(_write_gzipped_csv, ("pyarrow",), CopyForm.TEXT),
}
