"""Converting CSV cells with Arrow. What is not a plain number, ISO date or Boolean stays text, for type inference."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.arrow import convert_arrow_array
from streamsvm.io.options import ReadOptions
from streamsvm.io.type_inference import IDENTIFIER
from streamsvm.io.values import TEXT, Values


class ColumnParser:
    """Converts one column, block by block. The first block with a value decides its type."""

    def __init__(self, options: ReadOptions, decimal: str, is_text: bool) -> None:
        self._date_format, self._decimal = options.date_format, decimal
        # A marker that is a number is masked after parsing, so that a kept column retains it.
        self._markers = options.number_markers.difference(f"{number:g}" for number in options.missing_numbers)
        self._has_large_integers = self._has_respelled_integers = False
        self.dtype: np.dtype | None = TEXT if is_text else None
        self.time_zone: str | None = None
        self.needs_reparse = False  # earlier blocks were converted, but the column is text
        self._pa, self._compute = import_optional("pyarrow"), import_optional("pyarrow.compute")

    @property
    def is_lossless(self) -> bool:
        return not self._has_respelled_integers and not (self._has_large_integers and self.dtype == np.float64)

    def parse_block(self, cells: Any, is_first_block: bool) -> Values | None:
        """Return the values of trimmed cells, or None if all are missing."""
        if self.dtype != TEXT:
            is_missing = self._compute.is_in(cells, _build_arrow_strings(self._markers))
            present = cells
            if is_missing.true_count:
                present = self._compute.if_else(is_missing, self._pa.nulls(len(cells), cells.type), cells)
            if present.null_count == len(present):
                return None
            if (array := self._convert_cells(present)) is not None:
                values = convert_arrow_array(array)
                self.dtype = values.dtype if self.dtype is None else np.promote_types(self.dtype, values.dtype)
                self.time_zone = self.time_zone or getattr(array.type, "tz", None)
                return values
            self.dtype, self.needs_reparse = TEXT, not is_first_block
        return None if self.needs_reparse else convert_arrow_array(cells)

    def _convert_cells(self, cells: Any) -> Any:
        if self.dtype is None and self._matches_date_format(cells.drop_null()[0].as_py()):
            return None
        kind = "" if self.dtype is None else self.dtype.kind
        for kinds, convert in {"if": self._parse_numbers, "M": self._parse_times, "b": self._parse_booleans}.items():
            if kind in kinds and (array := convert(cells)) is not None:
                return array
        return None

    def _matches_date_format(self, cell: str) -> bool:
        if self._date_format:
            with suppress(ValueError):
                return cell == datetime.strptime(cell, self._date_format).strftime(self._date_format)
        return False

    def _parse_numbers(self, cells: Any) -> Any:
        if self._decimal == ",":
            if self._count_matches(cells, r"\."):
                return None
            cells = self._compute.replace_substring(cells, ",", ".")
        floats = self._try_cast(cells, self._pa.float64())
        if floats is None:
            return None
        if (self._compute.max(self._compute.abs(floats)).as_py() or 0) >= 2**53:
            self._has_large_integers |= bool(self._count_matches(cells, "^[-+]?[0-9]{16,}$"))
        if self._count_matches(cells.slice(0, 16), "[.eE]"):
            return floats
        integers = self._try_cast(cells, self._pa.int64())
        candidates = cells if integers is None else cells.filter(self._compute.starts_with(cells, "0")).unique()
        if self._count_matches(candidates, IDENTIFIER) and not self._count_matches(candidates, "[^0-9]"):
            return None
        self._has_respelled_integers |= bool(self._count_matches(candidates, r"^(0[0-9]|\+[0-9]+$)"))
        return floats if integers is None else integers

    def _parse_times(self, cells: Any) -> Any:
        arrow_types = (self._pa.date32(), self._pa.timestamp("us"), self._pa.timestamp("us", "UTC"))
        return next((times for target in arrow_types if (times := self._try_cast(cells, target)) is not None), None)

    def _parse_booleans(self, cells: Any) -> Any:
        is_boolean = self._count_matches(cells, "(?i)^(true|false)$") == len(cells) - cells.null_count
        return self._try_cast(cells, self._pa.bool_()) if is_boolean else None

    def _try_cast(self, cells: Any, arrow_type: Any) -> Any:
        try:
            return cells.cast(arrow_type)
        except self._pa.ArrowInvalid:
            return None

    def _count_matches(self, cells: Any, pattern: str) -> int:
        return self._compute.match_substring_regex(cells, pattern).true_count


@cache
def _build_arrow_strings(strings: Collection[str]) -> Any:
    """Build the array from buffers, because `pyarrow.array` imports pandas."""
    pa, encoded = import_optional("pyarrow"), [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
