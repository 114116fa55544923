"""Parquet files and hive-partitioned directories."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.arrow import convert_arrow_array, get_value_dtype
from streamsvm.io.decoding import decode_periods
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import Batch, Column, Table
from streamsvm.io.values import TEXT, CodedArray, Values

_BUFFER_BYTES = 1 << 16  # per column; without a buffer, whole row groups are loaded


class PartitionField(NamedTuple):
    """A column whose value is stored in the name of a directory."""

    value: str | int | None
    dtype: np.dtype

    def generate_rows(self, start: int, count: int) -> Values:
        levels = np.array([] if self.value is None else [self.value], self.dtype)
        return CodedArray(np.full(count, len(levels) - 1, np.int8), levels)


class RangeField(NamedTuple):
    """A pandas RangeIndex, which is stored only as metadata."""

    first: int
    step: int

    def generate_rows(self, start: int, count: int) -> Values:
        return self.first + self.step * np.arange(start, start + count)


class DecimalText(NamedTuple):
    """A decimal column as text. As float64, a long id would lose digits."""

    name: str


class ParquetTable(Table):
    def __init__(self, path: Path, partitions: dict[str, PartitionField], root: Path) -> None:
        self.name, self.path = str(path), path.absolute()
        with self._open_file() as file:
            self.n_rows, self._schema = file.metadata.num_rows, file.schema_arrow
        metadata = self._schema.pandas_metadata or {}
        pandas_types = {column.get("field_name"): column.get("pandas_type") for column in metadata.get("columns", [])}
        columns = [_build_column(field, pandas_types.get(field.name)) for field in self._schema]
        index = metadata.get("index_columns", [])
        # Keys above the directory that the user named are constant, so they are read only on request.
        root_keys = [name.partition("=")[0] for name in root.parts if "=" in name]
        columns += [
            Column(name, field.dtype, field, is_categorical=True)
            for name, field in partitions.items()
            if name not in self._schema.names
        ]
        is_extra = [column.name in (index if isinstance(column.field, str) else root_keys) for column in columns]
        self.columns = tuple(column for column, extra in zip(columns, is_extra, strict=True) if not extra)
        self.extra_columns = tuple(column for column, extra in zip(columns, is_extra, strict=True) if extra)
        for level in index:
            if isinstance(level, dict) and (name := str(level["name"] or "index")) not in self._schema.names:
                is_own = len(range(level["start"], level["stop"], level["step"])) == self.n_rows
                error = None if is_own else "is a RangeIndex of other rows: save the frame with index=True"
                field = RangeField(level["start"], level["step"])
                self.extra_columns += (Column(name, np.dtype(np.int64), field, error=error),)

    def read_exactly(self, column: Column) -> Column:
        is_decimal = column.arrow_type is not None and column.dtype.kind == "f"
        return column._replace(dtype=TEXT, field=DecimalText(column.name)) if is_decimal else column

    def iter_batches(self, fields: Collection[Any], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        names = [field for field in fields if isinstance(field, str)]
        decimals = [field for field in fields if isinstance(field, DecimalText)]
        stored_names = names + [field.name for field in decimals]
        with self._open_file() as file:
            if file.metadata.num_rows != self.n_rows or file.schema_arrow.names != self._schema.names:
                raise ValueError(f"{self.name} has changed since it was opened")
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            first_group = int(np.searchsorted(np.cumsum(sizes), start, side="right"))
            offset = sum(sizes[:first_group])
            for record_batch in file.iter_batches(
                batch_size, range(first_group, len(sizes)), stored_names, use_threads=False
            ):
                rows = record_batch.slice(min(start - offset, record_batch.num_rows))
                offset += record_batch.num_rows
                if (row_count := offset - start) > 0:
                    batch: Batch = {name: convert_arrow_array(rows.column(name)) for name in names}
                    batch |= {field: convert_arrow_array(rows.column(field.name).cast("string")) for field in decimals}
                    batch |= {field: field.generate_rows(start, row_count) for field in fields if field not in batch}
                    yield row_count, batch
                    start = offset

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        parquet, pa = import_optional("pyarrow.parquet", "Reading Parquet"), import_optional("pyarrow")
        try:
            with parquet.ParquetFile(
                self.path,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside 1677-2262
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{self.name} is damaged or incomplete: {error}") from error
        finally:
            pa.default_memory_pool().release_unused()


def open_parquet_tables(paths: list[Path], options: ReadOptions, root: Path) -> list[ParquetTable]:
    partitions = _discover_partitions([os.path.abspath(path) for path in paths])
    return [ParquetTable(path, keys, root) for path, keys in zip(paths, partitions, strict=True)]


def _discover_partitions(paths: list[str]) -> list[dict[str, PartitionField]]:
    if not any("=" in os.path.dirname(path) for path in paths):
        return [{} for _ in paths]  # pyarrow.dataset imports pandas, which takes 65 MiB
    datasets = import_optional("pyarrow.dataset", "Reading Parquet")
    discovery = datasets.FileSystemFactoryOptions(partitioning=datasets.HivePartitioning.discover())
    filesystem = import_optional("pyarrow.fs").LocalFileSystem()
    factory = datasets.FileSystemDatasetFactory(filesystem, paths, datasets.ParquetFileFormat(), discovery)
    try:
        dataset = factory.finish(factory.inspect(fragments=0))  # from the paths alone: the files' types may differ
    except import_optional("pyarrow").ArrowException as error:
        raise ValueError(f"The partition keys in paths such as {paths[0]} cannot be read: {error}") from error
    values_by_path = {
        fragment.path: datasets.get_partition_keys(fragment.partition_expression)
        for fragment in dataset.get_fragments()
    }
    dtypes = {
        field.name: np.dtype(np.int64) if field.type == "int32" else TEXT for field in dataset.partitioning.schema
    }
    return [
        {
            name: PartitionField(values_by_path[path].get(name), dtype)
            for name, dtype in dtypes.items()
            if f"{name}=" in path
        }
        for path in paths
    ]


def _build_column(field: Any, pandas_type: str | None) -> Column:
    dtype = get_value_dtype(field.type)
    if dtype is None:
        return Column(field.name, TEXT, field.name, error=f"holds {field.type} values, neither numbers nor text")
    is_categorical = pandas_type == "categorical" or import_optional("pyarrow").types.is_dictionary(field.type)
    column = Column(
        field.name, dtype, field.name, is_categorical=is_categorical, time_zone=getattr(field.type, "tz", None)
    )
    types = import_optional("pyarrow").types
    if types.is_decimal(field.type) or types.is_time(field.type):
        return column._replace(arrow_type=field.type)
    # A period is an extension type if pandas has registered it, and an annotated integer otherwise.
    metadata, frequency = field.metadata or {}, getattr(field.type, "freq", None)
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return decode_periods(column, *frequency.lstrip("0123456789").split("-")) if frequency else column
