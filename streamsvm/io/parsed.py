"""Text files, which are parsed once into cached blocks."""

import bz2
import gzip
import io
import lzma
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from compression import zstd
from contextlib import contextmanager, nullcontext
from pathlib import PurePath
from typing import IO, Any

from streamsvm.io.locations import Location
from streamsvm.io.table import Batch, Table
from streamsvm.io.text_cache import CacheEntry, TextCache

DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError)
_REMOTE_BUFFER_BYTES = 8 << 20
_OPENERS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}


@contextmanager
def open_decompressed(location: Location) -> Iterator[IO[bytes]]:
    with location.open() as raw_file:
        file = raw_file if location.path else io.BufferedReader(raw_file, _REMOTE_BUFFER_BYTES)  # type: ignore[type-var]
        with _OPENERS.get(PurePath(location.name).suffix.lower(), nullcontext)(file) as decompressed:
            yield decompressed


class ParsedTable(Table):
    """A pickle holds no rows: the file is parsed again when it is loaded."""

    location: Location
    is_readable_by_workers = False

    def __init__(self, location: Location, cache: TextCache) -> None:
        self.name, self.location, self.cache = location.name, location, cache
        self.blocks: list[tuple[int, CacheEntry]] = []
        self._parse_file()

    @abstractmethod
    def _parse_file(self) -> None:
        """Fill `blocks`, and set `n_rows` and the columns."""

    @abstractmethod
    def _load_block(self, entry: CacheEntry, fields: Collection[Any]) -> Batch:
        """Read at least `fields` of a block."""

    def iter_batches(self, fields: Collection[Any], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        offset = 0
        for block_size, entry in self.blocks:
            row_count = min(block_size, self.n_rows - offset)
            if batch_starts := range(max(start - offset, 0), row_count, batch_size):
                block = self._load_block(entry, fields)
                for batch_start in batch_starts:
                    stop = min(batch_start + batch_size, row_count)
                    yield stop - batch_start, {field: block[field][batch_start:stop] for field in fields}
            offset += block_size

    def __copy__(self) -> Any:
        """Share the cache, unlike a pickle."""
        table = object.__new__(type(self))
        vars(table).update(vars(self))
        vars(table).pop("column_by_name", None)
        return table

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name not in ("cache", "blocks")}

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state, cache=TextCache(), blocks=[])
        self._parse_file()
        if self.n_rows != state["n_rows"]:
            raise ValueError(f"{self.name} has changed since it was opened")
        vars(self).update(state)
