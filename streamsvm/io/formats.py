"""The table of file formats. A new format is one more entry in `FORMATS`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py

from streamsvm.io.csv import open_csv_tables
from streamsvm.io.hdf5 import Hdf5Table, has_netcdf_metadata
from streamsvm.io.libsvm import open_libsvm_tables
from streamsvm.io.netcdf import NetcdfTable
from streamsvm.io.npy import NpyTable
from streamsvm.io.options import ReadOptions
from streamsvm.io.parquet import open_parquet_tables
from streamsvm.io.paths import PathLike, expand_paths
from streamsvm.io.table import Table, format_names


class FileFormat(NamedTuple):
    open_files: Callable[[list[Path], ReadOptions, Path], Sequence[Table]]  # takes the files' common directory last
    signatures: tuple[bytes, ...] = ()
    suffixes: tuple[str, ...] = ()  # used only if no format recognises the contents
    recognize_contents: Callable[[Path], bool] = lambda path: False
    has_datasets: bool = False  # whether X= applies


def _open_each(open_table: Callable[[Path, ReadOptions], Table]) -> Callable:
    return lambda paths, options, root: [open_table(path, options) for path in paths]


FORMATS = {
    "netcdf": FileFormat(
        _open_each(NetcdfTable), (b"CDF\x01", b"CDF\x02", b"CDF\x05"), (".nc",), has_netcdf_metadata, has_datasets=True
    ),
    "hdf5": FileFormat(_open_each(Hdf5Table), recognize_contents=h5py.is_hdf5, has_datasets=True),
    "npy": FileFormat(_open_each(NpyTable), (b"\x93NUMPY",)),
    "parquet": FileFormat(open_parquet_tables, (b"PAR1\x15",), (".parquet",)),
    "libsvm": FileFormat(open_libsvm_tables, suffixes=(".libsvm", ".svm", ".svmlight")),
    "csv": FileFormat(open_csv_tables, suffixes=(".csv", ".tsv", ".tab", ".txt", ".data", ".dat")),
}
UNSUPPORTED_SIGNATURES = {
    b"MATLAB 5.0": "a MATLAB file older than version 7.3: save it with -v7.3",
    b"PK\x03\x04": "a zip archive, such as .npz or .xlsx: unpack it, or save it as CSV",
    b"\x80": "a pickle, which is never opened because it can run code: save the data as Parquet or HDF5",
}


def open_tables(items: Sequence[PathLike], options: ReadOptions) -> list[Table]:
    if options.format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {format_names(FORMATS)}; got {options.format!r}")
    paths, root = expand_paths(items)
    indices_by_format: dict[str, list[int]] = {}
    for index, path in enumerate(paths):
        name = _detect_format(path, options.format)
        if options.X is not None and not FORMATS[name].has_datasets:
            raise ValueError(f"X={options.X!r} names an HDF5 or netCDF dataset, but {path} is {name}: use columns=")
        indices_by_format.setdefault(name, []).append(index)
    table_by_index: dict[int, Table] = {}
    for name, indices in indices_by_format.items():
        tables = FORMATS[name].open_files([paths[index] for index in indices], options, root)
        table_by_index.update(zip(indices, tables, strict=True))
    return [table_by_index[index] for index in range(len(paths))]


def _detect_format(path: Path, stated_format: str | None) -> str:
    if not path.is_file() and path.exists():
        raise ValueError(f"{path} is a pipe or a device, which cannot be read twice: save the data to a file")
    with path.open("rb") as file:
        if not (signature := file.read(16)):
            raise ValueError(f"{path} is empty")
    if stated_format:
        return stated_format
    for name, file_format in FORMATS.items():
        if signature.startswith(file_format.signatures) or file_format.recognize_contents(path):
            return name
    for prefix, description in UNSUPPORTED_SIGNATURES.items():
        if signature.startswith(prefix):
            raise ValueError(f"{path} is {description}")
    for name, file_format in FORMATS.items():
        if any(suffix.lower() in file_format.suffixes for suffix in path.suffixes[-2:]):
            return name
    raise ValueError(f"{path} has no known signature or extension: pass format=, one of {format_names(FORMATS)}")
