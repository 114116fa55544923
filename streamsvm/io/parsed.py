"""Text files, which are parsed once into cached blocks."""

import bz2
import gzip
import lzma
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from compression import zstd
from pathlib import Path
from typing import IO, Any

from streamsvm.io.table import Batch, Table
from streamsvm.io.text_cache import CacheEntry, TextCache

DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError)
_OPENERS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}


def open_decompressed(path: Path, mode: str, encoding: str | None = None) -> IO:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, encoding=encoding)


class ParsedTable(Table):
    """A pickle holds no rows: the file is parsed again when it is loaded."""

    path: Path
    is_readable_by_workers = False

    def __init__(self, path: Path, cache: TextCache) -> None:
        self.name, self.path, self.cache = str(path), path.absolute(), cache
        self.blocks: list[tuple[int, CacheEntry]] = []
        self._parse_file()

    @abstractmethod
    def _parse_file(self) -> None:
        """Fill `blocks`, and set `n_rows` and the columns."""

    @abstractmethod
    def _load_block(self, entry: CacheEntry, fields: Collection[Any]) -> Callable[[slice], Batch]:
        """Read a block, and return a function that slices its rows."""

    def iter_batches(self, fields: Collection[Any], batch_size: int, start: int) -> Iterator[tuple[int, Batch]]:
        offset = 0
        for block_size, entry in self.blocks:
            row_count = min(block_size, self.n_rows - offset)
            if batch_starts := range(max(start - offset, 0), row_count, batch_size):
                slice_rows = self._load_block(entry, fields)
                for batch_start in batch_starts:
                    stop = min(batch_start + batch_size, row_count)
                    yield stop - batch_start, slice_rows(slice(batch_start, stop))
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
