"""The raw rows of several tables, concatenated and filtered by a selection."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamsvm.io.arrow import take_arrow_rows
from streamsvm.io.options import ReadOptions
from streamsvm.io.partition_keys import ConstantField
from streamsvm.io.roles import ExternalField, Part
from streamsvm.io.selection import BLOCK_ROWS, Selection
from streamsvm.io.table import CHUNK_VALUES, Batch, Column, get_fields

type ColumnSelector = Callable[[Part], Sequence[Column]]


@dataclass(frozen=True, eq=False, repr=False)
class TableRows:
    parts: tuple[Part, ...]
    options: ReadOptions = field(default_factory=ReadOptions)
    selection: Selection | None = None

    @property
    def name(self) -> str:
        other_count = len(self.parts) - 1
        suffix = f" and {other_count} more file{'s' * (other_count > 1)}" if other_count else ""
        return self.parts[0].table.name + suffix

    @property
    def n_rows(self) -> int:
        return self.selection.n_rows if self.selection else self.table_row_count

    @property
    def table_row_count(self) -> int:
        """The number of rows before any split."""
        return sum(part.table.n_rows for part in self.parts)

    def row_number(self, index: int) -> int:
        """Return the index of this source's row `index` in its files, which are counted consecutively."""
        return self.selection.find_row_number(index) if self.selection else int(index)

    def iter_columns(
        self, select_columns: ColumnSelector, rows: int | None = None, start: int = 0
    ) -> Iterator[tuple[Part, list]]:
        """Yield the values of each part's selected columns, by default a few megabytes at a time."""
        if column_count := len(select_columns(self.parts[0])):
            for part, batch in self.iter_batches(select_columns, rows or compute_batch_size(column_count), start):
                yield part, [column.extract_values(batch) for column in select_columns(part)]

    def iter_batches(
        self, select_columns: ColumnSelector, rows: int, start: int = 0, with_non_features: bool = False
    ) -> Iterator[tuple[Part, Batch]]:
        if rows < 1 or start < 0:
            raise ValueError(f"Expected at least 1 row per chunk and a start of 0 or more; got {rows} and {start}")
        if start >= self.n_rows:
            return
        position, part_start = self.row_number(start), 0
        for part in self.parts:
            if position < part_start + part.table.n_rows:
                fields = get_fields(select_columns(part)) + get_fields(part.non_features if with_non_features else ())
                for row_count, batch in _iter_joined_batches(part, dict.fromkeys(fields), rows, position, part_start):
                    if not self.selection:
                        yield part, batch
                    elif len(indices := np.flatnonzero(self.selection.get_mask(position, position + row_count))):
                        yield part, {key: _take_rows(values, indices) for key, values in batch.items()}
                    position += row_count
            part_start += part.table.n_rows


def compute_batch_size(column_count: int) -> int:
    return max(1, min(BLOCK_ROWS, CHUNK_VALUES // column_count))


def _iter_joined_batches(part: Part, fields: dict, rows: int, start: int, offset: int) -> Iterator[tuple[int, Batch]]:
    """Yield the table's batches with the fields that it does not store. It begins at row `offset` of the source."""
    constants = [key for key in fields if isinstance(key, ConstantField)]
    stored_fields = [key for key in fields if not isinstance(key, ConstantField | ExternalField)]
    with ExitStack() as stack:
        readers = {
            key: stack.enter_context(key.table.open_reader([key.field]))
            for key in fields
            if isinstance(key, ExternalField)
        }
        for row_count, batch in part.table.iter_batches(stored_fields, rows, start - offset):
            batch |= {key: read_rows(start, start + row_count)[key.field] for key, read_rows in readers.items()}
            yield row_count, batch | {key: key.generate_rows(row_count) for key in constants}
            start += row_count


def _take_rows(values: Any, indices: np.ndarray) -> Any:
    if isinstance(values, np.ndarray):
        return values.take(indices, axis=0)
    return take_arrow_rows(values, indices) if hasattr(values, "null_count") else values[indices]
