"""A CSV file as a table."""

import copy
import os
import unicodedata
import warnings
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.arrow import convert_arrow_array
from streamsvm.io.csv.cells import ColumnParser
from streamsvm.io.csv.header import detect_decimal, find_header
from streamsvm.io.csv.rows import MalformedCsvError, open_rows
from streamsvm.io.csv.totals import find_totals_rows
from streamsvm.io.locations import Location
from streamsvm.io.options import ReadOptions
from streamsvm.io.parsed import ParsedTable
from streamsvm.io.partition_keys import PartitionKeys
from streamsvm.io.table import Batch, Column, format_names
from streamsvm.io.text_cache import CacheEntry, TextCache
from streamsvm.io.values import TEXT

_SAMPLE_CELLS = 1 << 14


class CsvTable(ParsedTable):
    has_types = False

    def __init__(
        self, location: Location, partition_keys: PartitionKeys, cache: TextCache, options: ReadOptions
    ) -> None:
        self._options, self._partition_keys = options, partition_keys
        self._text_fields, self._escape = frozenset[Any](), '"'
        super().__init__(location, cache)
        for row in self._totals_rows:
            warnings.warn(
                f"{self.name}: data row {row} (counted from 0) holds totals, so training and scoring skip it",
                skip_file_prefixes=(os.path.dirname(os.path.dirname(os.path.dirname(__file__))),),
            )

    @property
    def stored_options(self) -> dict[str, Any]:
        return {"default_header": self._options.header, "default_decimal": "," if self.decimal == "," else None}

    def apply_options(self, options: ReadOptions) -> CsvTable:
        decimal = self._known_decimal or options.default_decimal or "."
        contradicts_header = self.has_names and options.default_header is False and self._options.default_header is None
        if options.na_values == self._options.na_values and decimal == self.decimal and not contradicts_header:
            return self
        return self._reparse_file(options, self._text_fields)

    def force_text(self, fields: Collection[Any]) -> CsvTable:
        indices = {field for field in fields if isinstance(field, int) and self._dtypes[field] != TEXT}
        return self._reparse_file(self._options, self._text_fields | indices) if indices else self

    def _reparse_file(self, options: ReadOptions, text_fields: frozenset) -> CsvTable:
        table = copy.copy(self)
        table._options, table._text_fields = options, text_fields
        table._parse_file()
        if table.has_names != self.has_names:
            raise ValueError(f"{self.name} seems to have a header, unlike the training file: pass header=True or False")
        if table.n_rows != self.n_rows:
            raise ValueError(f"{self.name} has changed since it was opened")
        return table

    def _parse_file(self) -> None:
        try:
            late_text_fields = self._parse_blocks()
        except MalformedCsvError as error:
            self._escape = "\\"  # as Spark writes a quote, which may first occur in any row
            try:
                late_text_fields = self._parse_blocks()
            except ValueError:
                raise error from error.__cause__
        while late_text_fields:
            self._text_fields |= late_text_fields
            late_text_fields = self._parse_blocks()
        if not hasattr(self, "_totals_rows"):  # a later parse may read the numbers as text
            self._totals_rows = find_totals_rows(self)
        self.skipped_rows = np.union1d(self.skipped_rows, self._totals_rows).astype(np.int64)

    def _parse_blocks(self) -> set[int]:
        """Parse the file, and return the columns that turned out to be text after their first block."""
        compute, options = import_optional("pyarrow.compute", "Reading CSV"), self._options
        self.blocks, self.n_rows, empty_rows = [], 0, [np.empty(0, np.int64)]
        with open_rows(self.location, options, self._escape) as (dialect, preamble, raw_blocks):
            blocks = ([compute.utf8_trim_whitespace(cells) for cells in block] for block in raw_blocks)
            if not (first_block := next(blocks, None)):
                raise ValueError(f"{self.name} is empty")
            sample = [cells[: max(100, _SAMPLE_CELLS // dialect.width)].to_pylist() for cells in first_block]
            rows = [[cell or "" for cell in row] for row in zip(*sample, strict=True)]
            data_start, names = find_header(rows, preamble, dialect, options, self.name)
            self._known_decimal = options.stated_decimal or detect_decimal(rows[data_start:], dialect.delimiter)
            self.decimal = self._known_decimal or options.default_decimal or "."
            declared = self._find_text_columns(names or [f"x{index}" for index in range(dialect.width)])
            text_fields = declared | self._text_fields
            parsers = [ColumnParser(options, self.decimal, index in text_fields) for index in range(dialect.width)]
            if names and data_start < len(rows) and set(rows[data_start]) <= {"", "-"} and dialect.width > 1:
                empty_rows.append(np.array([0]))  # dashes in place of units
            for block in chain([[cells[data_start:] for cells in first_block]], blocks):
                if row_count := len(block[0]):
                    empty_rows.append(self.n_rows + _find_empty_rows(block))
                    values = (
                        parser.parse_block(cells, not self.n_rows) for parser, cells in zip(parsers, block, strict=True)
                    )
                    entries = list(map(self.cache.write_value, values))
                    self.blocks.append((row_count, self.cache.write_value((row_count, entries))))
                    self.n_rows += row_count
        # Empty rows between data rows keep their index. Those at the end of the file are not rows.
        indices = np.unique(np.concatenate(empty_rows))
        is_trailing = indices == np.arange(self.n_rows - len(indices), self.n_rows)
        self.skipped_rows, self.n_rows = indices[~is_trailing], self.n_rows - int(is_trailing.sum())
        self._build_columns(names, parsers, declared)
        return {index for index, parser in enumerate(parsers) if parser.needs_reparse}

    def _find_text_columns(self, names: list[str]) -> set[int]:
        index_by_key = {key: index for index, name in enumerate(names) for key in (index, index - len(names), name)}
        if unknown := [key for key in self._options.text_columns if key not in index_by_key]:
            raise ValueError(f"{self.name} has no column {unknown[0]!r}. It holds: {format_names(names)}")
        return {index_by_key[key] for key in self._options.text_columns}

    def _build_columns(self, names: list[str] | None, parsers: list[ColumnParser], declared: set[int]) -> None:
        self.has_names, self.extra_columns, columns = names is not None, (), []
        # A column without values takes the type of that column in any other file.
        self._dtypes = [np.dtype(np.uint8) if parser.dtype is None else parser.dtype for parser in parsers]
        # A headerless file may end each line in a delimiter, unless the model expects that column.
        trailing_index = len(parsers) - 1 if self._options.column_count != len(parsers) else None
        for index, parser in enumerate(parsers):
            name = unicodedata.normalize("NFC", names[index]) if names else ""
            if not name and parser.dtype is None and (names or index == trailing_index):
                continue
            column = Column(
                name or f"x{index}",
                self._dtypes[index],
                index,
                is_categorical=index in declared,
                time_zone=parser.time_zone,
                is_lossless=parser.is_lossless,
            )
            if names and not name and not index:
                self.extra_columns = (column._replace(name="x0" if "index" in names else "index"),)
            else:
                columns.append(column)
        self.columns = tuple(columns)
        self._partition_keys.append_to(self)

    def _load_block(self, entry: CacheEntry, fields: Collection[Any]) -> Batch:
        (row_count, entries), batch = self.cache.read_value(entry), {}
        for field in fields:
            values, dtype = self.cache.read_value(entries[field]), self._dtypes[field]
            values = np.ma.masked_array(np.zeros(row_count, dtype), True) if values is None else values
            batch[field] = values if dtype == TEXT else values.astype(dtype, copy=False)
        return batch


def open_csv_tables(files: dict[Location, PartitionKeys], options: ReadOptions) -> list[CsvTable]:
    cache = TextCache()  # one open file for any number of tables
    return [CsvTable(location, keys, cache, options) for location, keys in files.items()]


def _find_empty_rows(block: list[Any]) -> np.ndarray:
    compute, indices = import_optional("pyarrow.compute"), np.arange(len(block[0]))
    for cells in block:
        lengths: Any = convert_arrow_array(compute.binary_length(cells))
        if not len(indices := indices[np.ma.filled(lengths, 0)[indices] == 0]):
            break
    return indices
