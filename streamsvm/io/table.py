"""The interface of every format: columns, and their raw values in batches."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamsvm.io.locations import Location
from streamsvm.io.options import Key, ReadOptions
from streamsvm.io.values import TEXT, Values, mask_markers

MAX_COLUMNS = 100_000
MAX_TARGETS = 256
CHUNK_VALUES = 1 << 20
_MAX_LISTED_COLUMNS = 10_000
_DUPLICATE_ERROR = "shares its name with another column: make the names unique"

type Batch = dict[Hashable, Any]  # the same rows of each requested field
type RowReader = Callable[[int, int], Any]  # reads the rows from `start` to `stop`


class CopyForm(Enum):
    """How an output format takes the columns that are copied to it."""

    NUMPY = auto()
    ARROW = auto()  # as the original Arrow array, if there is one
    TEXT = auto()  # as NumPy arrays, with the original spelling if there is one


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
    units: str = ""  # of numbers, in CF's notation
    missing_markers: frozenset = frozenset()  # decoded values that count as missing
    is_lossless: bool = True  # False if parsing changed a value, such as +49 or a 17-digit id among floats
    arrow_field: Any = None  # set if the values are Arrow arrays, for `CopyForm.ARROW`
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
        values = raw if self.decode is None else self.decode(raw)
        return mask_markers(values, self.missing_markers) if self.missing_markers else values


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
        name = self.names[position] if self.names else f"x{position}"
        error = _DUPLICATE_ERROR if name in self._duplicate_names else None
        return self.template._replace(name=name, position=position, error=error)

    @cached_property
    def _duplicate_names(self) -> set[str]:
        return {name for name, count in Counter(self.names).items() if count > 1}

    @cached_property
    def _position_by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names or ())}

    def get_column(self, name: str) -> Column | None:
        if self.names:
            return self[self._position_by_name[name]] if name in self._position_by_name else None
        is_valid = re.fullmatch(r"x(0|[1-9][0-9]{0,9})", name) and int(name[1:]) < self.column_count
        return self[int(name[1:])] if is_valid else None


def map_columns(columns: Sequence[Column], convert: Callable[[Column], Column]) -> Sequence[Column]:
    if isinstance(columns, MatrixColumns):
        return replace(columns, template=convert(columns.template))
    return tuple(map(convert, columns))


def get_column_names(columns: Sequence[Column]) -> tuple[str, ...]:
    return (isinstance(columns, MatrixColumns) and columns.names) or tuple(column.name for column in columns)


def build_matrix_columns(template: Column, column_count: int) -> MatrixColumns:
    check_column_count(column_count)
    return MatrixColumns(template, column_count)


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(f"The data has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Is it transposed?")


class Table(ABC):
    """One file or array. It holds no open file, so it can be pickled and read by several threads."""

    name: str
    location: Location | None = None
    n_rows: int
    columns: Sequence[Column]  # the default features
    extra_columns: tuple[Column, ...] = ()  # used only if requested by name
    matrices: Mapping[str, tuple[Column, ...]] = {}  # groups of `extra_columns` that can be a multi-output target
    has_names: bool = True  # False if the names are generated from indices
    has_types: bool = True  # False if the format stores every value as text
    decimal: str = "."  # of numbers that are stored as text
    skipped_rows: np.ndarray = np.empty(0, np.int64)  # indices of empty rows and totals, which only get predictions
    is_readable_by_workers: bool = True  # of a file; False if its pickle cannot simply open it again
    is_target_optional: bool = False  # whether training skips rows with a missing target
    width_advice: str = ""  # ends the message about a wrong number of features

    @abstractmethod
    def iter_batches(self, fields: Collection[Hashable], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        """Yield (row count, batch) from row `start` on, with at most `batch_size` rows each."""

    @property
    def path(self) -> Path | None:
        return self.location.path if self.location else None

    @property
    def is_file(self) -> bool:
        return self.location is not None

    @property
    def default_target(self) -> str | None:
        return "y" if self.is_file and ("y" in self.column_by_name or "y" in self.matrices) else None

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

    def read_as_feature(self, column: Column) -> Column:
        return column

    def read_exactly(self, column: Column, form: CopyForm) -> Column:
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
            columns[column.name] = duplicate._replace(error=_DUPLICATE_ERROR) if duplicate else column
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

    def find_target_columns(self, key: Key) -> tuple[Column, ...]:
        return (isinstance(key, str) and self.matrices.get(key.rpartition("/")[2])) or (self.find_readable_column(key),)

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


def buffer_reads(read_rows: RowReader, block_starts: Sequence[int], row_count: int) -> RowReader:
    """Serve sequential reads from whole blocks, so that a storage chunk is decoded once. The first starts at 0."""
    cache: dict[int, np.ndarray] = {}

    def read_buffered(start: int, stop: int) -> np.ndarray:
        slices = []
        for index in range(bisect_right(block_starts, start) - 1, bisect_right(block_starts, stop - 1)):
            if (offset := block_starts[index]) not in cache:
                cache.clear()
                cache[offset] = read_rows(
                    offset, block_starts[index + 1] if index + 1 < len(block_starts) else row_count
                )
            slices.append(cache[offset][max(start - offset, 0) : stop - offset])
        return concatenate_rows(slices)

    return read_buffered


def concatenate_rows(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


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
