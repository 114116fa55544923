"""NumPy's .npy files."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager

import numpy as np

from streamsvm.io.decoding import build_column, build_record_columns
from streamsvm.io.locations import LocalFile
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import Batch, RandomAccessTable, RowReader, build_matrix_columns

FIELD = "array"


class NpyTable(RandomAccessTable):
    location: LocalFile

    def __init__(self, location: LocalFile, options: ReadOptions) -> None:
        self.name, self.location = location.name, location
        array = self._map_file()
        self.n_rows, self.has_names = len(array) if array.ndim else 0, bool(array.dtype.names)
        self._layout = (array.shape, array.dtype)
        column = build_column("x0", array.dtype, FIELD)
        if array.ndim == 1:
            self.columns = build_record_columns(array.dtype, FIELD) or (column,)
        elif array.ndim == 2 and array.dtype.kind in "biuf":
            self.columns = build_matrix_columns(column, array.shape[1])
        else:
            raise ValueError(
                f"{self.name} holds {array.dtype} of shape {array.shape}; expected a matrix of numbers or records"
            )

    @contextmanager
    def open_reader(self, fields: Collection[Hashable]) -> Iterator[RowReader]:
        array = self._map_file()
        if (array.shape, array.dtype) != self._layout:
            raise ValueError(f"{self.name} has changed since it was opened")
        with self.location.open() as file:

            def read_rows(start: int, stop: int) -> Batch:
                if not array.flags.c_contiguous:  # mapped once per batch, because mapped pages stay resident
                    return {FIELD: np.array(self._map_file()[start:stop])}
                rows = np.empty((stop - start, *array.shape[1:]), array.dtype)
                file.seek(array.offset + start * rows[:1].nbytes)
                if file.readinto(rows.view(np.uint8).data) != rows.nbytes:  # type: ignore[attr-defined]
                    raise ValueError(f"{self.name} was truncated while it was being read")
                return {FIELD: rows}

            yield read_rows

    def _map_file(self) -> np.memmap:
        try:
            return np.lib.format.open_memmap(self.location.path, "r")
        except ValueError as error:
            raise ValueError(
                f"{self.name} is truncated, or holds pickled objects, which are never opened: {error}"
            ) from error
