"""Lazy frames and other streams of Arrow batches.

A query such as a join may give its rows in another order each time. So it runs once, into a temporary file.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from narwhals.dependencies import is_dask_dataframe, is_polars_lazyframe

from streamsvm._utils.atomic_write import annotate_disk_full_error
from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.locations import LocalFile
from streamsvm.io.parquet import ParquetTable
from streamsvm.io.partition_keys import PartitionKeys
from streamsvm.io.text_cache import get_disk_temp_directory, open_unnamed_file

_ROW_GROUP_ROWS = 1 << 17


class StreamTable(ParquetTable):
    is_file = is_readable_by_workers = False

    def __init__(self, stream: Any) -> None:
        pa, parquet = (import_optional(name, "Reading a lazy frame") for name in ("pyarrow", "pyarrow.parquet"))
        tables = _iter_tables(stream, pa)
        if (first := next(tables, None)) is None:
            raise ValueError(f"X is a {type(stream).__name__} without rows")
        descriptor = open_unnamed_file(self)
        try:
            with (
                annotate_disk_full_error(get_disk_temp_directory()),
                open(descriptor, "wb", closefd=False) as file,
                parquet.ParquetWriter(
                    file,
                    first.schema,
                    compression="none",
                    use_dictionary=_list_text_columns(first),
                    write_statistics=False,
                ) as writer,
            ):
                for table in chain([first], tables):
                    writer.write_table(table.cast(first.schema), _ROW_GROUP_ROWS)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"X cannot be read: {error}. Its columns are: {first.schema}") from error
        super().__init__(LocalFile("X", Path(f"/dev/fd/{descriptor}")), PartitionKeys())

    def __reduce__(self) -> NoReturn:
        raise TypeError("A source of a lazy frame cannot be pickled: its rows are in a temporary file of this process")


def _iter_tables(stream: Any, pa: Any) -> Iterator[Any]:
    if is_polars_lazyframe(stream):
        return (frame.to_arrow() for frame in stream.collect_batches(chunk_size=_ROW_GROUP_ROWS, engine="streaming"))
    if is_dask_dataframe(stream):
        frames = (partition.compute() for partition in stream.partitions)
        return (pa.Table.from_pandas(frame, preserve_index=bool(frame.index.name)) for frame in frames if len(frame))
    reader = stream.to_arrow_reader(_ROW_GROUP_ROWS) if hasattr(type(stream), "to_arrow_reader") else stream  # DuckDB
    return (pa.Table.from_batches([batch]) for batch in pa.RecordBatchReader.from_stream(reader))


def _list_text_columns(table: Any) -> list[str]:
    """Dictionary encoding of numbers would only slow down the writing."""
    is_primitive = import_optional("pyarrow").types.is_primitive
    return [field.name for field in table.schema if not is_primitive(field.type)]
