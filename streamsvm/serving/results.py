"""The batches of results that the writers take."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.io.table import Column
from streamsvm.io.values import convert_to_numbers


class ResultColumn(NamedTuple):
    """Some rows of one result: a vector, or a matrix whose columns may have labels."""

    name: str
    values: Any  # a NumPy array, or an Arrow array if `source_column` has an `arrow_field`
    labels: Sequence | None = None
    source_column: Column | None = None  # of a kept column

    def split_matrix(self) -> list[ResultColumn]:
        if self.source_column or self.values.ndim == 1:
            return [self]
        labels = range(self.values.shape[1]) if self.labels is None else self.labels
        return [ResultColumn(f"{self.name}_{label}", row) for label, row in zip(labels, self.values.T, strict=True)]


type Batches = Iterable[list[ResultColumn]]


class RowStream:
    """Rows that are produced in blocks of one size and consumed in blocks of another."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks, self._remainder = iter(blocks), np.empty(0)

    def iter_slices(self, row_count: int) -> Iterator[np.ndarray]:
        while row_count:
            block = self._remainder if len(self._remainder) else next(self._blocks)
            rows, self._remainder = block[:row_count], block[row_count:]
            row_count -= len(rows)
            yield rows

    def take_rows(self, row_count: int) -> np.ndarray:
        return np.concatenate(list(self.iter_slices(row_count)))


class ArrayEncoder:
    """Converts one result's batches for HDF5, netCDF and Zarr, which have neither nulls nor a type for times."""

    def __init__(self, column: ResultColumn, has_gaps: bool = False) -> None:
        """`has_gaps` says that some cells of the output get no value."""
        dtype, self._name = column.values.dtype, column.name
        self._has_missing, self._has_fill_value = has_gaps, False
        self._units = {"M": "seconds since 1970-01-01", "m": "seconds"}.get(dtype.kind)
        self._units = self._units or (column.source_column.units if column.source_column else None)
        self.dtype = np.dtype({"O": object, "U": object, "M": float, "m": float}.get(dtype.kind, dtype))
        self.dtype = self.dtype.newbyteorder("=") if dtype.kind in "iuf" else self.dtype
        self.fill_value: Any = {"O": "", "f": np.nan, "b": -1}.get(self.dtype.kind)
        if self.fill_value is None:
            self.fill_value = np.iinfo(dtype).max

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Booleans with missing values become int8."""
        if self.dtype.kind == "O":
            values = values.astype(object)
            return np.where(np.equal(values, None), "", values)  # type: ignore[call-overload]
        if self.dtype.kind == "f":
            return convert_to_numbers(values)
        self._has_missing |= bool(np.ma.is_masked(values))
        self._has_fill_value |= bool((np.ma.compressed(values) == self.fill_value).any())
        if self._has_missing and self._has_fill_value:
            raise ValueError(f"Column {self._name!r} holds both missing values and {self.fill_value}: write Parquet")
        is_masked_boolean = self.dtype.kind == "b" and np.ma.is_masked(values)
        return np.ma.filled(values.astype(np.int8) if is_masked_boolean else values, self.fill_value)

    def get_attributes(self, fill_attribute: str) -> dict[str, Any]:
        """Integers get a fill value only if they need one, since readers convert such columns to floats."""
        attributes = {fill_attribute: self.fill_value} if self._has_missing and self.dtype.kind in "biu" else {}
        return attributes | ({"units": self._units} if self._units else {})
