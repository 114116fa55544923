"""The interface of every format: columns, and their raw values in batches."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamsvm.io.options import Key, ReadOptions
from streamsvm.io.values import TEXT, Values

MAX_COLUMNS = 100_000
_MAX_LISTED_COLUMNS = 10_000

type Batch = dict[Hashable, Any]  # the same rows of each requested field
type RowReader = Callable[[int, int], Any]  # reads the rows from `start` to `stop`


class Column(NamedTuple):
    """One column of a field, which is the array that a format reads at once: a vector, a matrix or records."""

    name: str
    dtype: np.dtype  # after decoding
    field: Hashable
    member: str | None = None  # if the field holds records
    position: int | None = None  # if the field or member is a matrix
    decode: Callable[[Any], Values] | None = None
    is_categorical: bool = False  # as declared by the format
    time_zone: str | None = None  # of timestamps, whose values are in UTC
    arrow_type: Any = None  # restored by `keep`, if `dtype` cannot express it
    error: str | None = None  # why it cannot be read; raised only if the column is used

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    def extract_values(self, batch: Batch) -> Values:
        raw = batch[self.field]
        if self.member is not None:
            raw = raw[self.member]
        if self.position is not None:
            raw = raw[:, self.position]
        return raw if self.decode is None else self.decode(raw)


@dataclass(frozen=True)
class MatrixColumns(Sequence[Column]):
    """All columns of one numeric matrix, in order, so that its rows need no copy. Each is created on request."""

    template: Column
    column_count: int
    names: tuple[str, ...] | None = None  # by default x0, x1 and so on

    def __len__(self) -> int:
        return self.column_count

    def __getitem__(self, key: Any) -> Any:
        if isinstance(position := range(self.column_count)[key], range):
            return tuple(map(self.__getitem__, position))
        return self.template._replace(name=self.names[position] if self.names else f"x{position}", position=position)

    @cached_property
    def _position_by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names or ())}

    def get_column(self, name: str) -> Column | None:
        if self.names:
            return self[self._position_by_name[name]] if name in self._position_by_name else None
        is_valid = re.fullmatch(r"x(0|[1-9][0-9]{0,9})", name) and int(name[1:]) < self.column_count
        return self[int(name[1:])] if is_valid else None


def get_column_names(columns: Sequence[Column]) -> tuple[str, ...]:
    return (isinstance(columns, MatrixColumns) and columns.names) or tuple(column.name for column in columns)


def build_matrix_columns(
    field: Hashable, column_count: int, dtype: np.dtype, decode: Callable | None = None
) -> MatrixColumns:
    check_column_count(column_count)
    return MatrixColumns(Column("", dtype, field, decode=decode), column_count)


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(f"The data has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Is it transposed?")


class Table(ABC):
    """One file or array. It holds no open file, so it can be pickled and read by several threads."""

    name: str
    path: Path | None = None
    n_rows: int
    columns: Sequence[Column]  # the default features
    extra_columns: tuple[Column, ...] = ()  # used only if requested by name
    has_names: bool = True  # False if the names are generated from indices
    has_types: bool = True  # False if the format stores every value as text
    decimal: str = "."  # of numbers that are stored as text
    empty_rows: np.ndarray = np.empty(0, np.int64)  # indices of rows that have no value in any column
    is_readable_by_workers: bool = True  # False if loading its pickle would parse its file again
    is_target_optional: bool = False  # whether training skips rows with a missing target
    width_advice: str = ""  # ends the message about a wrong number of features

    @abstractmethod
    def iter_batches(self, fields: Collection[Hashable], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        """Yield (row count, batch) from row `start` on, with at most `batch_size` rows each."""

    @property
    def default_target(self) -> str | None:
        return "y" if self.path and "y" in self.column_by_name else None

    @property
    def stored_options(self) -> dict[str, Any]:
        """The fields of `ReadOptions` that a model trained on this table applies at prediction."""
        return {}

    def apply_options(self, options: ReadOptions) -> Table:
        """Return the table as read with `options`."""
        return self

    def force_text(self, fields: Collection[Hashable]) -> Table:
        """Return the table without type inference for `fields`."""
        return self

    def read_exactly(self, column: Column) -> Column:
        """Return a variant of `column` that loses no digits, for copying it."""
        return column

    def check_complete(self, fields: Collection[Hashable]) -> None:  # noqa: B027
        """Raise if `fields`, the features and the target, show that the file was never finished."""

    @cached_property
    def column_by_name(self) -> dict[str, Column]:
        """Omits the columns of a wide matrix, which `get_column` finds."""
        columns: dict[str, Column] = {}
        is_wide = isinstance(self.columns, MatrixColumns) and len(self.columns) > _MAX_LISTED_COLUMNS
        for column in (*(() if is_wide else self.columns), *self.extra_columns):
            duplicate = columns.get(column.name)
            columns[column.name] = (
                duplicate._replace(error="shares its name with another column") if duplicate else column
            )
        return columns

    def get_column(self, name: str) -> Column | None:
        """Return the column with exactly this name, if any."""
        column = self.column_by_name.get(name)
        return column or (self.columns.get_column(name) if isinstance(self.columns, MatrixColumns) else None)

    def match_names(self, names: Sequence[str]) -> list[Column | None]:
        """Return the column for each name, ignoring case only if the whole header is in another case.

        One name of one or two letters is always exact: T and t, or CO and Co, are different quantities.
        """
        columns = [self.get_column(name) for name in names]
        cased = [(name, column) for name, column in zip(names, columns, strict=True) if name.lower() != name.upper()]
        if any(column for _, column in cased) or (len(cased) == 1 and len(cased[0][0]) <= 2):
            return columns
        candidates: dict[str, Column | None] = {}
        for name, column in self.column_by_name.items():
            candidates[name.casefold()] = None if name.casefold() in candidates else column
        is_unique = len({name.casefold() for name in names}) == len(names)
        return [candidates.get(name.casefold()) for name in names] if is_unique else columns

    def find_column(self, key: Key) -> Column:
        """Return the column with this name or index, which may be unreadable."""
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            if not -len(self.columns) <= key < len(self.columns):
                raise ValueError(f"{self.name} has no column at position {key}: it has {len(self.columns)} columns")
            return self.columns[key]
        if not isinstance(key, str):
            raise TypeError(f"Expected a column's name or position, got {key!r}")
        if not (column := self.match_names([key])[0]):
            raise ValueError(f"{self.name} has no column {key!r}. It holds: {format_names(self.column_by_name)}")
        return column

    def find_readable_column(self, key: Key) -> Column:
        return self.check_readable(self.find_column(key))

    def check_readable(self, column: Column) -> Column:
        if column.error:
            raise ValueError(f"{self.name}: column {column.name!r} {column.error}")
        return column


class RandomAccessTable(Table):
    """A table in which any range of rows can be read directly."""

    batch_boundaries: np.ndarray = np.empty(0, np.int64)  # sorted rows that start a batch, to bound a sparse one's size

    @abstractmethod
    def open_reader(self, fields: Collection[Hashable]) -> AbstractContextManager[RowReader]:
        """Return a context manager for a function that reads a `Batch` of `fields`."""

    def iter_batches(self, fields: Collection[Hashable], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        with self.open_reader(fields) as read_rows:
            for end in (*self.batch_boundaries.tolist(), self.n_rows):
                while start < end:
                    stop = min(start + batch_size, end)
                    yield stop - start, read_rows(start, stop)
                    start = stop


def buffer_reads(read_rows: RowReader, block_size: int, row_count: int) -> RowReader:
    """Serve sequential reads from aligned blocks of `block_size` rows, so that a storage chunk is decoded once."""
    cache: dict[int, np.ndarray] = {}

    def read_buffered(start: int, stop: int) -> np.ndarray:
        slices = []
        for offset in range(start - start % block_size, stop, block_size):
            if offset not in cache:
                cache.clear()
                cache[offset] = read_rows(offset, min(offset + block_size, row_count))
            slices.append(cache[offset][max(start - offset, 0) : stop - offset])
        return concatenate_rows(slices)

    return read_buffered


def concatenate_rows(arrays: list[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    return np.ma.concatenate(arrays) if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate(arrays)


def get_fields(columns: Sequence[Column]) -> list[Hashable]:
    return list(
        dict.fromkeys(column.field for column in (columns[:1] if isinstance(columns, MatrixColumns) else columns))
    )


def describe_dtype_error(dtype: np.dtype) -> str | None:
    return None if dtype.kind in "biufmMO" else f"holds {dtype} values, which are neither real numbers nor text"


def format_names(names: Iterable[str], limit: int = 40) -> str:
    """Format names for an error message."""
    names = list(names)
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + suffix if names else "nothing"
