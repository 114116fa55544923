"""An HDF5 file as a table."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import h5py

from streamsvm._utils.atomic_write import LOCK_UNSUPPORTED_ERRNOS
from streamsvm.io.hdf5.anndata_elements import FrameField
from streamsvm.io.hdf5.datasets import PACKING_ATTRIBUTES, build_vector_column
from streamsvm.io.hdf5.fields import Field
from streamsvm.io.hdf5.layouts import find_layout
from streamsvm.io.hdf5.storage import find_fill_suffix
from streamsvm.io.locations import LocalFile
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import Column, MatrixColumns, RandomAccessTable, RowReader

_MIN_UNFINISHED_ROWS = 100


class Hdf5Table(RandomAccessTable):
    location: LocalFile

    def __init__(self, location: LocalFile, options: ReadOptions) -> None:
        self.name, self.location, self._options = location.name, location, options
        with open_hdf5(self.location.path) as file:
            layout = find_layout(file, options)
        self.n_rows, columns, self.has_names, extra_columns, self._transposed, self.batch_boundaries, self.matrices = (
            layout
        )
        self.columns = columns if isinstance(columns, MatrixColumns) else tuple(map(self._check_length, columns))
        self.extra_columns = (*map(self._check_length, extra_columns), *chain.from_iterable(self.matrices.values()))

    @property
    def stored_options(self) -> dict[str, Any]:
        return {"transposed": self._transposed}

    def apply_options(self, options: ReadOptions) -> Hdf5Table:
        """The target's length or the model may change a matrix's orientation."""
        if self.has_names or (options.target, options.transposed) == (self._options.target, self._options.transposed):
            return self
        return Hdf5Table(self.location, options)

    def get_column(self, name: str) -> Column | None:
        """Any vector in the file is a column, named by its path."""
        if column := super().get_column(name):
            return column
        column = super().get_column(name.lstrip("/").removeprefix("obs/"))
        if column and isinstance(column.field, FrameField):
            return column
        with open_hdf5(self.location.path) as file:
            node = file.get(name) if name else None
            column = None if node is None else build_vector_column(node, name, name)
        return self._check_length(column) if column else None

    def check_complete(self, fields: Collection[Any]) -> None:
        """HDF5 does not record which parts of a contiguous dataset were written."""
        if self.n_rows < _MIN_UNFINISHED_ROWS or not all(isinstance(field, Field) for field in fields):
            return
        with open_hdf5(self.location.path) as file:
            start = find_fill_suffix(file, fields, self.n_rows, _MIN_UNFINISHED_ROWS)
        if self.n_rows - start >= _MIN_UNFINISHED_ROWS:
            raise ValueError(
                f"{self.name} seems incomplete: from row {start} on, all {self.n_rows - start} rows hold only the fill "
                "value in the features and the target, as rows that were never written do. If they are real data, "
                "pass allow_fill_rows=True to open_source"
            )

    @contextmanager
    def open_reader(self, fields: Collection[Any]) -> Iterator[RowReader]:
        with open_hdf5(self.location.path) as file:
            readers = {field: field.create_reader(file) for field in fields}
            yield lambda start, stop: {field: read_rows(start, stop) for field, read_rows in readers.items()}

    def _check_length(self, column: Column) -> Column:
        row_count = getattr(column.field, "n_rows", self.n_rows)
        if column.error or row_count == self.n_rows:
            return column
        return column._replace(error=f"has {row_count} rows, but the features have {self.n_rows}")


def has_netcdf_metadata(path: Path) -> bool:
    """Whether `path` is a netCDF-4 file, or an HDF5 file that uses netCDF's packing attributes."""
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        markers = ("_Netcdf4Dimid", *PACKING_ATTRIBUTES)
        nodes = filter(None, map(file.get, file))
        return "_NCProperties" in file.attrs or any(marker in node.attrs for node in nodes for marker in markers)


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with _open_shared_file(path) as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:  # h5py raises any of these for a damaged file
        if isinstance(error, BlockingIOError) or "already open for" in str(error):
            raise ValueError(
                f"{path} is open for writing in another process, or its writer was killed. Close it there, "
                "write it in SWMR mode, or reset it with h5clear -s"
            ) from error
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error


def _open_shared_file(path: Path) -> h5py.File:
    """HDF5 requires the access flags of a SWMR writer, and of any other handle in this process."""
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if error.errno in LOCK_UNSUPPORTED_ERRNOS or ("locking" in str(error) and "match" in str(error)):
            return h5py.File(path, "r", locking=False)
        if "already open for write" in str(error) or "SWMR" in str(error):
            return h5py.File(path, "r", swmr=True)
        raise
