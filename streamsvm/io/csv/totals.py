"""Recognising a spreadsheet's row of totals."""

import re

import numpy as np

from streamsvm.io.table import Column, Table
from streamsvm.io.values import Values, convert_to_array, convert_to_codes, convert_to_numbers

_LABEL = re.compile(r"(?i)(grand |sub-?)?totals?\b.*|(sum|summe|gesamt|gesamtsumme|totale|totaal|somme|suma):?")
_MIN_DATA_ROWS = 3
_TOLERANCE = 1e-3  # relative, since a spreadsheet rounds the values that it saves
_BATCH_ROWS = 1 << 16


def find_totals_rows(table: Table) -> list[int]:
    """Return the first or last row if it has a unique label such as "Total", or holds the sums of the other rows."""
    columns = [column for column in (*table.extra_columns, *table.columns) if isinstance(column.field, int)]
    if table.n_rows <= _MIN_DATA_ROWS:
        return []
    fields, numeric = [column.field for column in columns], [column for column in columns if column.dtype.kind in "if"]
    sums, maxima, nonzero_counts = np.zeros((3, len(numeric)))
    for _, batch in table.iter_batches([column.field for column in numeric], _BATCH_ROWS, 0) if numeric else ():
        values = np.nan_to_num([convert_to_numbers(batch[column.field]) for column in numeric], posinf=0, neginf=0)
        with np.errstate(over="ignore"):
            sums, nonzero_counts = sums + values.sum(axis=1), nonzero_counts + np.count_nonzero(values, axis=1)
        maxima = np.maximum(maxima, np.abs(values).max(axis=1))
    rows = []
    for row in 0, table.n_rows - 1:
        _, batch = next(table.iter_batches(fields, 1, row))
        cells = np.array([convert_to_numbers(batch[column.field])[0] for column in numeric], np.float64)
        is_sum = np.isclose(2 * cells, sums, _TOLERANCE, 0) & (nonzero_counts > _MIN_DATA_ROWS)
        # Small integers of both signs often equal the sum of the others by chance.
        is_evident = is_sum & ((np.abs(cells) == maxima) | (cells != np.round(cells)))
        has_sums = is_evident.any() and 2 * is_sum.sum() > np.count_nonzero(np.nan_to_num(cells))
        if has_sums or any(
            _is_unique_label(table, column, batch[column.field]) for column in columns if column.is_text
        ):
            rows.append(row)
    return rows


def _is_unique_label(table: Table, column: Column, cell: Values) -> bool:
    if not _LABEL.fullmatch(label := convert_to_array(cell)[0] or ""):
        return False
    blocks = (convert_to_codes(batch[column.field]) for _, batch in table.iter_batches([column.field], _BATCH_ROWS, 0))
    return sum(block.count_levels()[block.levels == label].sum() for block in blocks) == 1
