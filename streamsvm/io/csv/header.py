"""Where a CSV file's data starts, its column names, and its decimal mark.

DuckDB's sniffer always guesses whether there is a header. These rules raise an error if the file is ambiguous.
"""

import re
from typing import NamedTuple

import numpy as np

from streamsvm.io.csv.rows import Dialect, PreambleLine
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import format_names
from streamsvm.io.type_inference import DATE_LIKE, NUMBER_LIKE

type Row = list[str]

_MAX_TITLE_ROWS = 50
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be a thousand
_PLAIN_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
_DECIMAL_PATTERNS = {mark: re.compile(rf"[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?") for mark in ".,"}


class Header(NamedTuple):
    data_start: int  # the index of the first data row
    names: Row | None


def find_header(
    rows: list[Row], preamble: list[PreambleLine], dialect: Dialect, options: ReadOptions, name: str
) -> Header:
    """Locate the header among the first `rows` of the file `name`, or in its `preamble`."""
    row_indices = [index for index, row in enumerate(rows) if any(row)]
    if not (rows := [rows[index] for index in row_indices]):
        return Header(0, None)
    # A spreadsheet pads a title with empty cells.
    max_count = max(map(_count_values, rows))
    start = next(index for index, row in enumerate(rows) if not row[0] or 2 * _count_values(row) > max_count)
    numeric = _find_numeric_columns(rows[start + 1 :], options)
    has_label = _has_label(rows[start], numeric, options)
    if (
        preamble
        and not has_label
        and options.header is not False
        and (names := _get_preamble_names(preamble, rows, dialect, options))
    ):
        return Header(0, names)
    has_header = options.header
    if options.default_header is False and any(map(_is_value, rows[start])):
        has_label = False  # a code such as V45 above numeric codes
    if has_header is None:
        has_header = start <= _MAX_TITLE_ROWS and (
            has_label or _is_header(rows[start], rows[start + 1 :], options, name)
        )
    titles = [line.cells for line in preamble if not line.text.startswith("#")]
    for cells in titles:
        may_be_data = any(map(_is_value, cells)) or _count_values(cells) >= dialect.width - 1
        if (may_be_data and not has_header) or len(titles) > _MAX_TITLE_ROWS:
            raise ValueError(
                f"{name} has {dialect.width} columns, but begins with a row of {len(cells)}: {format_names(cells, 10)}"
            )
    if has_header:
        return Header(row_indices[start] + 1, rows[start])
    # Without a header, a sparse row is a title only if it cannot be data.
    is_title = [_has_label(row, numeric, options) and not any(map(_is_value, row)) for row in rows[:start]]
    title_count = [*is_title, False].index(False)
    return Header(row_indices[title_count] if title_count else 0, None)


def _get_preamble_names(
    preamble: list[PreambleLine], rows: list[Row], dialect: Dialect, options: ReadOptions
) -> Row | None:
    text, cells = preamble[-1]
    if text.startswith("#"):  # numpy.savetxt
        return cells if len(cells) == dialect.width else None
    if len(cells) != dialect.width - 1 or len(preamble) > 1 or any(map(_is_value, cells)):
        return None
    if not any(row[-1] for row in rows):  # the data rows end in a delimiter
        return [*cells, ""]
    # R's write.table omits the name of the row names. Unquoted decimal commas also add a cell.
    has_row_names = len({row[0] for row in rows}) == len(rows)
    is_unambiguous = options.header or text.startswith('"') or (dialect.delimiter != "," and len(cells) > 1)
    return ["", *cells] if has_row_names and is_unambiguous else None


def _is_header(row: Row, data: list[Row], options: ReadOptions, name: str) -> bool:
    """Decide for a first row that has no label above a numeric column."""
    if options.feature_names and set(options.feature_names) <= set(row):
        return True
    if any(map(_is_value, row)):
        if not _may_be_numeric_header(row, data):
            return False
    elif _find_numeric_columns(data, options):
        return False
    elif not any(cell and cell == other[index] for other in data for index, cell in enumerate(row)):
        return options.default_header is not False
    if options.default_header is None:
        raise ValueError(
            f"{name} begins with {format_names(row, 10)}, which may be names or data: pass header=True or header=False"
        )
    return options.default_header


def _may_be_numeric_header(row: Row, data: list[Row]) -> bool:
    """Detect names such as 0, 1, 2, years or wavelengths: a regular sequence, or values unlike their columns."""
    indices = [index for index, cell in enumerate(row) if _PLAIN_NUMBER.fullmatch(cell)]
    values = np.array([float(row[index]) for index in indices])
    if len(set(values)) < len(values) or not len(values):
        return False
    steps = np.diff(values)
    is_years = all(re.fullmatch(r"(19|20)\d\d", row[index]) for index in indices)
    is_regular = len(values) > 2 and np.allclose(steps, steps[0])
    if np.array_equal(values, range(len(values))) and (is_regular or row == ["", *map(str, range(len(values)))]):
        return True
    columns = [np.array([float(other[i]) for other in data if _PLAIN_NUMBER.fullmatch(other[i])]) for i in indices]
    if is_years and len(values) > 1 and not any(((column >= 1900) & (column < 2100)).any() for column in columns):
        return bool(data)
    if is_regular and (is_years or len(values) > 3):
        second_row = [column[0] for column in columns if len(column)]
        return len(second_row) < len(values) or not np.allclose(np.diff(second_row), steps[0])
    return (len(values) > 1 or is_years or row == ["0"]) and all(map(_is_outlier, values, columns, strict=True))


def _is_outlier(value: float, column: np.ndarray) -> bool:
    if len(column) < 5:
        return False
    margin = np.ptp(column) / 2
    return not column.min() - margin <= value <= column.max() + margin or (
        value % 1 == 0 and np.mean(column % 1 == 0) < 0.1
    )


def _find_numeric_columns(rows: list[Row], options: ReadOptions) -> set[int]:
    """Return the indices of the columns that hold more numbers and dates than labels."""
    markers = options.number_markers
    return {
        index
        for index, cells in enumerate(zip(*rows[:100], strict=True))
        if sum(1 if _is_value(cell) else -1 for cell in cells if cell not in markers) > 0
    }


def _has_label(row: Row, indices: set[int], options: ReadOptions) -> bool:
    markers = options.number_markers
    return any(row[index] not in markers and not _is_value(row[index]) for index in indices)


def _is_value(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell) or DATE_LIKE.fullmatch(cell)) or cell.lower() in ("true", "false")


def _count_values(row: Row) -> int:
    return sum(map(bool, row))


def detect_decimal(rows: list[Row], delimiter: str) -> str | None:
    """Return the decimal mark, or None if `rows` do not show it."""
    cells = [cell for row in rows for cell in row if delimiter == "," or not _AMBIGUOUS_NUMBER.fullmatch(cell)]
    has_point = any(map(_DECIMAL_PATTERNS["."].fullmatch, cells))
    has_comma = any(_DECIMAL_PATTERNS[","].fullmatch(cell) and not _AMBIGUOUS_NUMBER.fullmatch(cell) for cell in cells)
    return "." if has_point else "," if has_comma else None
