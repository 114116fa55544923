"""The table of file formats. A new format is one more entry in `FORMATS`."""

from collections.abc import Callable, Sequence
from itertools import starmap
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import h5py

from streamsvm.io.csv import open_csv_tables
from streamsvm.io.grids.stores import open_netcdf_table, open_zarr_table
from streamsvm.io.hdf5 import Hdf5Table, has_netcdf_metadata
from streamsvm.io.libsvm import open_libsvm_tables
from streamsvm.io.locations import Location
from streamsvm.io.npy import NpyTable
from streamsvm.io.options import ReadOptions
from streamsvm.io.parquet import ParquetTable
from streamsvm.io.partition_keys import PartitionKeys, find_partition_keys
from streamsvm.io.paths import PathLike, expand_paths, read_signature
from streamsvm.io.root import RootTable
from streamsvm.io.table import Table, format_names


class FileFormat(NamedTuple):
    open_files: Callable[[dict[Location, PartitionKeys], ReadOptions], Sequence[Table]]
    signatures: tuple[bytes, ...] = ()
    suffixes: tuple[str, ...] = ()  # used only if no format recognises the contents
    recognize_contents: Callable[[Path], bool] = lambda path: False
    has_datasets: bool = False  # whether X= applies
    is_local_only: bool = False


def _open_each(open_table: Callable[[Any, ReadOptions], Table]) -> Callable:
    return lambda files, options: [open_table(location, options) for location in files]


FORMATS = {
    "netcdf": FileFormat(
        _open_each(open_netcdf_table),
        (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
        (".nc",),
        has_netcdf_metadata,
        has_datasets=True,
        is_local_only=True,
    ),
    "hdf5": FileFormat(_open_each(Hdf5Table), (b"\x89HDF",), (), h5py.is_hdf5, has_datasets=True, is_local_only=True),
    "npy": FileFormat(_open_each(NpyTable), (b"\x93NUMPY",), is_local_only=True),
    "parquet": FileFormat(lambda files, _: list(starmap(ParquetTable, files.items())), (b"PAR1\x15",), (".parquet",)),
    "root": FileFormat(_open_each(RootTable), (b"root\x00",), (".root",), has_datasets=True),
    "zarr": FileFormat(_open_each(open_zarr_table), has_datasets=True),
    "libsvm": FileFormat(open_libsvm_tables, suffixes=(".libsvm", ".svm", ".svmlight")),
    "csv": FileFormat(open_csv_tables, suffixes=(".csv", ".tsv", ".tab", ".txt", ".data", ".dat")),
}
UNSUPPORTED_SIGNATURES = {
    b"MATLAB 5.0": "a MATLAB file older than version 7.3: save it with -v7.3",
    b"PK\x03\x04": "a zip archive, such as .npz or .xlsx: unpack it, or save it as CSV",
    b"\x80": "a pickle, which is never opened because it can run code: save the data as Parquet or HDF5",
}


def open_tables(items: Sequence[PathLike], options: ReadOptions, storage_options: dict | None = None) -> list[Table]:
    if options.format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {format_names(FORMATS)}; got {options.format!r}")
    locations, root_components = expand_paths(items, storage_options)
    files_by_format: dict[str, dict[Location, PartitionKeys]] = {}
    for location, keys in zip(locations, find_partition_keys(locations, root_components), strict=True):
        name = _detect_format(location, options.format)
        if options.X is not None and not FORMATS[name].has_datasets:
            raise ValueError(f"X={options.X!r} names a dataset or tree, but {location.name} is {name}: use columns=")
        if FORMATS[name].is_local_only and not location.path:
            raise ValueError(f"{location.name} is {name}, which is read only from a local file: download it")
        files_by_format.setdefault(name, {})[location] = keys
    tables: dict[Location, Table] = {}
    for name, files in files_by_format.items():
        tables.update(zip(files, FORMATS[name].open_files(files, options), strict=True))
    return [tables[location] for location in locations]


def _detect_format(location: Location, stated_format: str | None) -> str:
    suffixes = {suffix.lower() for suffix in PurePath(location.name).suffixes[-2:]}
    suffix_format = next((name for name, entry in FORMATS.items() if suffixes.intersection(entry.suffixes)), None)
    if suffix_format and not location.path:  # saves requests to the server
        return stated_format or suffix_format
    if location.is_directory():  # any other directory was expanded to its files
        return "zarr"
    if not (signature := read_signature(location)):
        raise ValueError(f"{location.name} is empty")
    if stated_format:
        return stated_format
    for name, entry in FORMATS.items():
        if signature.startswith(entry.signatures) or (location.path and entry.recognize_contents(location.path)):
            return name
    for prefix, description in UNSUPPORTED_SIGNATURES.items():
        if signature.startswith(prefix):
            raise ValueError(f"{location.name} is {description}")
    if not suffix_format:
        raise ValueError(
            f"{location.name} has no known signature or extension: pass format=, one of {format_names(FORMATS)}"
        )
    return suffix_format
