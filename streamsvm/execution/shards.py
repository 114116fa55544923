"""Float32 rows in memory or in a file, behind one interface."""

import mmap
import os
from bisect import bisect_right
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamsvm._utils.atomic_write import annotate_disk_full_error

MAX_MAPPED_BYTES = 16 << 20
"""Touched pages count as the process's memory, so a reader releases them whenever it has read this many bytes."""


_MAX_PAGE_BYTES = 64 << 10


def compute_gap_rows(width: int) -> int:
    """Return the unused rows between the spans of two tasks. An NFS client may write back a whole page."""
    return -(-_MAX_PAGE_BYTES // (4 * width))


class MemoryShard:
    def __init__(self, n_rows: int, width: int) -> None:
        self._rows = np.empty((n_rows, width), np.float32)

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        self._rows[start : start + len(rows)] = rows

    def read_spans(self, spans: np.ndarray) -> np.ndarray:
        return np.concatenate([self._rows[start:stop] for start, stop in spans.tolist()])

    def view(self, start: int, stop: int) -> np.ndarray:
        rows = self._rows[start:stop]
        rows.flags.writeable = False  # as a file's are, so that one compiled signature serves both
        return rows

    def release(self) -> None:
        """Nothing is mapped."""

    def discard_rows(self) -> None:
        self._rows = self._rows[:0].copy()


class FileShard:
    """Written with system calls, as writing to a mapping on a full disk raises SIGBUS. Pickles as its path."""

    def __init__(self, path: Path, width: int) -> None:
        self.path, self._width = path, width
        self._map: mmap.mmap | None = None
        self._views: dict[tuple[int, int], np.ndarray] = {}  # since the last release
        self._touched_bytes = 0

    def __reduce__(self) -> tuple[type, tuple[Path, int]]:
        return FileShard, (self.path, self._width)

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        data, offset = rows.reshape(-1).view(np.uint8).data, start * self._width * 4
        with annotate_disk_full_error(self.path):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                while data:
                    written = os.pwrite(descriptor, data, offset)
                    data, offset = data[written:], offset + written
            finally:
                os.close(descriptor)

    def read_spans(self, spans: np.ndarray) -> np.ndarray:
        """Return a copy of the rows of each (start, stop) in `spans`, concatenated."""
        rows = np.empty((np.diff(spans).sum(), self._width), np.float32)
        remaining = rows.reshape(-1).view(np.uint8).data
        with open(self.path, "rb", buffering=0) as file:
            for start, stop in (spans * (4 * self._width)).tolist():
                while start < stop:
                    if not (count := os.preadv(file.fileno(), [remaining[: stop - start]], start)):
                        raise EOFError(f"{self.path} is truncated: it ends at byte {start}, expected {stop}")
                    start, remaining = start + count, remaining[count:]
        return rows

    def view(self, start: int, stop: int) -> np.ndarray:
        """Mapped rows. Call this only once all writing is done."""
        if (rows := self._views.get((start, stop))) is not None:
            return rows
        if self._map is None:
            with open(self.path, "rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED, prot=mmap.PROT_READ)
        n_bytes = (stop - start) * self._width * 4
        if self._touched_bytes + n_bytes > MAX_MAPPED_BYTES:
            self.release()
        self._touched_bytes += n_bytes
        rows = np.frombuffer(self._map, np.float32, n_bytes // 4, start * self._width * 4).reshape(-1, self._width)
        self._views[start, stop] = rows
        return rows

    def release(self) -> None:
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
        self._views, self._touched_bytes = {}, 0

    def discard_rows(self) -> None:
        self._map, self._views = None, {}
        self.path.unlink(missing_ok=True)


class ChainedShard(NamedTuple):
    """Several shards under one row numbering. It maps nothing, so it holds no pages and no open files."""

    offsets: tuple[int, ...]  # of each shard's first row, ascending
    shards: tuple[Shard, ...]

    def append_shard(self, offset: int, shard: Shard) -> ChainedShard:
        return ChainedShard((*self.offsets, offset), (*self.shards, shard))

    def _find_shard(self, row: int) -> tuple[int, Shard]:
        index = bisect_right(self.offsets, row) - 1
        return self.offsets[index], self.shards[index]

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        offset, shard = self._find_shard(start)
        shard.write_rows(start - offset, rows)

    def read_spans(self, spans: np.ndarray) -> np.ndarray:
        groups = groupby(spans.tolist(), lambda span: self._find_shard(span[0]))
        parts = [shard.read_spans(np.array(list(group)) - offset) for (offset, shard), group in groups]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def view(self, start: int, stop: int) -> np.ndarray:
        rows = self.read_spans(np.array([[start, stop]]))
        rows.flags.writeable = False
        return rows

    def release(self) -> None:
        """Nothing is mapped."""

    def discard_rows(self) -> None:
        """The rows belong to the chained shards."""


type Shard = MemoryShard | FileShard | ChainedShard
