"""The batches of results that the writers take."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamsvm.io.table import Column
from streamsvm.io.values import convert_to_numbers


class ResultColumn(NamedTuple):
    """Some rows of one result: a vector, or a matrix whose columns may have labels."""

    name: str
    values: np.ndarray
    labels: Sequence | None = None
    source_column: Column | None = None  # of a kept column

    def split_matrix(self) -> list[ResultColumn]:
        if self.values.ndim == 1:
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


def convert_to_storable(values: np.ndarray) -> tuple[np.ndarray, str | None]:
    """Convert text to `str` objects and times to seconds, for HDF5 and netCDF. Also return the CF units."""
    if values.dtype.kind in "OU":
        values = values.astype(object)
        return np.where(np.equal(values, None), "", values), None  # type: ignore[call-overload]
    if values.dtype.kind in "mM":
        return convert_to_numbers(values), "seconds since 1970-01-01" if values.dtype.kind == "M" else "seconds"
    return values, None
