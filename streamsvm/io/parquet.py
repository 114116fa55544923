"""Parquet files. `pyarrow.dataset` would import pandas, which takes 0.5 s and 60 MiB in every process."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.arrow import convert_arrow_array, get_value_dtype
from streamsvm.io.decoding import decode_periods
from streamsvm.io.locations import Location
from streamsvm.io.partition_keys import PartitionKeys
from streamsvm.io.table import Batch, Column, CopyForm, Table
from streamsvm.io.values import TEXT

# For all columns together. Without a buffer, whole row groups are loaded.
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 8 << 20, 32 << 20
_MAX_DICTIONARY_BYTES_PER_ROW = 4


class RangeField(NamedTuple):
    """A pandas RangeIndex, which is stored only as metadata."""

    first: int
    step: int


class CopiedField(NamedTuple):
    """A column as its Arrow array, or as text."""

    name: str
    form: CopyForm


class ParquetTable(Table):
    location: Location

    def __init__(self, location: Location, partition_keys: PartitionKeys) -> None:
        self.name, self.location = location.name, location
        with self._open_stream() as stream:
            file = _open_parquet(stream)
        self.n_rows, self._schema = file.metadata.num_rows, file.schema_arrow
        self._dictionary_names = _find_dictionary_columns(file.metadata)
        metadata = self._schema.pandas_metadata or {}
        pandas_types = {column.get("field_name"): column.get("pandas_type") for column in metadata.get("columns", [])}
        columns = [_build_column(field, pandas_types.get(field.name)) for field in self._schema]
        index = metadata.get("index_columns", [])
        self.columns = tuple(column for column in columns if column.name not in index)
        self.extra_columns = tuple(column for column in columns if column.name in index)
        partition_keys.append_to(self)
        for level in index:
            if isinstance(level, dict) and (name := str(level["name"] or "index")) not in self._schema.names:
                has_same_length = len(range(level["start"], level["stop"], level["step"])) == self.n_rows
                error = None if has_same_length else "is a RangeIndex of other rows: save the frame with index=True"
                field = RangeField(level["start"], level["step"])
                self.extra_columns += (Column(name, np.dtype(np.int64), field, error=error),)

    def read_exactly(self, column: Column, form: CopyForm) -> Column:
        if not isinstance(column.field, str) or self._schema.get_field_index(column.field) < 0:
            return column
        types, field = import_optional("pyarrow").types, self._schema.field(column.field)
        if form is CopyForm.ARROW:
            return column._replace(field=CopiedField(field.name, form), decode=None, arrow_field=field, error=None)
        if types.is_decimal(field.type) or (form is CopyForm.TEXT and types.is_time(field.type)):
            return column._replace(dtype=TEXT, field=CopiedField(field.name, CopyForm.TEXT))
        return column

    def iter_batches(self, fields: Collection[Any], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        copied_names = [field.name for field in fields if isinstance(field, CopiedField)]
        names = list(dict.fromkeys([field for field in fields if isinstance(field, str)] + copied_names))
        dictionary_names = self._dictionary_names.intersection(names).difference(copied_names)
        for rows in self._iter_record_batches(names, dictionary_names, batch_size, start):
            yield rows.num_rows, {field: _extract_field(rows, field, start) for field in fields}
            start += rows.num_rows

    def _iter_record_batches(self, names: list[str], dictionary_names: set, batch_size: int, start: int) -> Iterator:
        with self._open_stream() as stream:
            metadata = _open_parquet(stream).metadata
            if metadata.num_rows != self.n_rows or not set(names) <= set(metadata.schema.to_arrow_schema().names):
                raise ValueError(f"{self.name} has changed since it was opened")
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            offsets = np.cumsum([0, *(group.num_rows for group in groups)])
            first_group = int(np.searchsorted(offsets, start, side="right")) - 1
            # Remote row groups that fit in the buffer are fetched together, in few requests.
            prefetch_count = 0 if self.path else _REMOTE_BUFFER_BYTES // max(1, *(g.total_byte_size for g in groups))
            buffer_size = (_LOCAL_BUFFER_BYTES if self.path else _REMOTE_BUFFER_BYTES) // max(len(names), 1)
            file = _open_parquet(stream, metadata, dictionary_names, buffer_size, pre_buffer=prefetch_count > 0)
            skip_count = start - int(offsets[first_group])
            for indices in batched(range(first_group, len(groups)), prefetch_count or len(groups), strict=False):
                for batch in file.iter_batches(batch_size, indices, names, use_threads=False):
                    if skip_count < batch.num_rows:
                        yield batch.slice(max(skip_count, 0))
                    skip_count -= batch.num_rows

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        pa = import_optional("pyarrow", "Reading Parquet")
        try:
            with pa.OSFile(str(self.path)) if self.path else self.location.open() as stream:
                yield stream
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"{self.name} is damaged or incomplete: {error}") from error
        finally:
            pa.default_memory_pool().release_unused()


def _open_parquet(
    stream: Any, metadata: Any = None, dictionary_names: Any = None, buffer_size: int = 0, pre_buffer: bool = False
) -> Any:
    return import_optional("pyarrow.parquet").ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=dictionary_names,
        buffer_size=buffer_size,
        pre_buffer=pre_buffer,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside 1677-2262
    )


def _find_dictionary_columns(metadata: Any) -> set[str]:
    """Return the text columns that are stored as codes into few values, which are then read without expanding them."""
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
    return {
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size <= _MAX_DICTIONARY_BYTES_PER_ROW * chunk.num_values
    }


def _extract_field(rows: Any, field: str | CopiedField | RangeField, first_row: int) -> Any:
    match field:
        case RangeField(first, step):
            return first + step * np.arange(first_row, first_row + rows.num_rows)
        case CopiedField(name, form):
            return (
                rows.column(name) if form is CopyForm.ARROW else convert_arrow_array(rows.column(name).cast("string"))
            )
    return convert_arrow_array(rows.column(field))


def _build_column(field: Any, pandas_type: str | None) -> Column:
    if (dtype := get_value_dtype(field.type)) is None:
        return Column(field.name, TEXT, field.name, error=f"holds {field.type} values, neither numbers nor text")
    metadata = field.metadata or {}
    column = Column(
        field.name,
        dtype,
        field.name,
        is_categorical=pandas_type == "categorical" or import_optional("pyarrow").types.is_dictionary(field.type),
        time_zone=getattr(field.type, "tz", None),
        units=metadata.get(b"units", b"").decode(errors="replace"),
    )
    # A period is an extension type if pandas has registered it, and an annotated integer otherwise.
    frequency = getattr(field.type, "freq", None)
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return decode_periods(column, *frequency.lstrip("0123456789").split("-")) if frequency else column
