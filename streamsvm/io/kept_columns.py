"""Reading columns in order to copy them, without a model's conversions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamsvm.io.categories import normalize_category
from streamsvm.io.options import Key
from streamsvm.io.roles import Part
from streamsvm.io.rows import TableRows
from streamsvm.io.table import Column, CopyForm
from streamsvm.io.values import TEXT, CodedArray, convert_to_array, convert_to_codes


class KeptColumns:
    """The columns `keys`, each in one type across all files."""

    def __init__(self, rows: TableRows, keys: Sequence[Key], form: CopyForm) -> None:
        tables, column_lists, self._dtypes = [part.table for part in rows.parts], [], []
        originals = [[table.find_column(key) for table in tables] for key in keys]
        text_columns = [columns for columns in originals if _requires_text(columns, tables, form)]
        tables = [table.force_text({columns[i].field for columns in text_columns}) for i, table in enumerate(tables)]
        for key in keys:
            columns = [table.read_exactly(table.find_column(key), form) for table in tables]
            if any(column.arrow_field != columns[0].arrow_field for column in columns):
                columns = [table.read_exactly(table.find_column(key), CopyForm.NUMPY) for table in tables]
            column_lists.append([table.check_readable(column) for table, column in zip(tables, columns, strict=True)])
            self._dtypes.append(np.result_type(*(column.dtype for column in columns)))
        parts = tuple(Part(table, [columns[i] for columns in column_lists]) for i, table in enumerate(tables))
        self.columns, self._rows = parts[0].features, TableRows(parts, selection=rows.selection)

    def iter_batches(self, batch_size: int, start: int = 0) -> Iterator[list[Any]]:
        """Yield an Arrow array for each column that has an `arrow_field`, and a NumPy array for any other."""
        for part, batch in self._rows.iter_columns(lambda part: part.features, batch_size, start):
            yield list(map(_convert_to_dtype, batch, part.features, self._dtypes, strict=True))


def _requires_text(columns: list[Column], tables: list, form: CopyForm) -> bool:
    """Whether a CSV file's cells are copied as they are spelled."""
    is_respelled = form is CopyForm.TEXT and any(
        not table.has_types and column.dtype.kind not in "iu" for table, column in zip(tables, columns, strict=True)
    )
    return is_respelled or any(column.is_text or not column.is_lossless for column in columns)


def _convert_to_dtype(values: Any, column: Column, dtype: np.dtype) -> Any:
    if column.arrow_field is not None:
        return values
    if dtype == TEXT and values.dtype != TEXT:
        coded = convert_to_codes(values)
        values = CodedArray(coded.codes, np.array([normalize_category(level) for level in coded.levels.tolist()], TEXT))
    array = convert_to_array(values)
    converted = array.astype(dtype, copy=False)
    if array.dtype.kind in "iu" and dtype.kind == "f" and np.any(np.abs(converted) >= 2.0**53):
        raise ValueError(f"Column {column.name!r} has other types in other files, and {dtype} would round its integers")
    return converted
