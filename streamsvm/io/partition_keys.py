"""Hive partition keys: columns whose values are stored in directory names such as year=2024.

`pyarrow.dataset` would import pandas to discover them, and reads 00501 as 501.
"""

import re
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from streamsvm.io.locations import Location
from streamsvm.io.table import Column, Table
from streamsvm.io.values import TEXT, CodedArray

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?")


class ConstantField(NamedTuple):
    name: str
    value: str | int | None
    dtype: np.dtype

    def generate_rows(self, row_count: int) -> CodedArray:
        levels = np.array([] if self.value is None else [self.value], self.dtype)
        return CodedArray(np.full(row_count, len(levels) - 1, np.int8), levels)


class PartitionKeys(NamedTuple):
    """The keys of one file."""

    columns: tuple[Column, ...] = ()
    constant_names: frozenset[str] = frozenset()  # above the path that the user named, so read only on request

    def append_to(self, table: Table) -> None:
        """A column that the file itself stores takes precedence."""
        stored_names = {column.name for column in (*table.columns, *table.extra_columns)}
        columns = [column for column in self.columns if column.name not in stored_names]
        table.columns = (*table.columns, *(column for column in columns if column.name not in self.constant_names))
        table.extra_columns += tuple(column for column in columns if column.name in self.constant_names)


def find_partition_keys(locations: Sequence[Location], root_components: Sequence[str]) -> list[PartitionKeys]:
    """A key has one type in all files. It is categorical unless it holds dates, which type inference parses."""
    file_keys = [_parse_keys(location.absolute_name.split("/")[:-1]) for location in locations]
    templates = {}
    for name in {name for keys in file_keys for name in keys}:
        values = [value for keys in file_keys if (value := keys.get(name))]
        dtype = np.dtype(np.int64) if all(map(_INTEGER.fullmatch, values)) else TEXT
        templates[name] = Column(name, dtype, None, is_categorical=not all(map(_DATE.fullmatch, values)))

    def build_column(name: str, value: str | None) -> Column:
        return templates[name]._replace(field=ConstantField(name, value, templates[name].dtype))

    constant_names = frozenset(_parse_keys(root_components))
    return [PartitionKeys(tuple(starmap(build_column, keys.items())), constant_names) for keys in file_keys]


def _parse_keys(components: Sequence[str]) -> dict[str, str | None]:
    pairs = (component.split("=", 1) for component in components if "=" in component)
    return {unquote(name): None if value == _NULL_VALUE else unquote(value) for name, value in pairs}
