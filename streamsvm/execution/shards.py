"""Float32 rows in memory or in a file, behind one interface."""

import mmap
import os
from pathlib import Path

import numpy as np

from streamsvm._utils.atomic_write import annotate_disk_full_error

MAX_MAPPED_BYTES = 16 << 20
"""Touched pages count as the process's memory, so a reader releases them whenever it has read this many bytes."""


_MAX_PAGE_BYTES = 64 << 10


def compute_gap_rows(width: int) -> int:
    """Return the unused rows between the spans of two tasks. An NFS client may write back a whole page."""
    return -(-_MAX_PAGE_BYTES // (4 * width))


def write_bytes(path: Path, array: np.ndarray, offset: int) -> None:
    """Write with system calls, as writing to a mapping on a full disk raises SIGBUS."""
    data = array.reshape(-1).view(np.uint8).data
    with annotate_disk_full_error(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            while data:
                written = os.pwrite(descriptor, data, offset)
                data, offset = data[written:], offset + written
        finally:
            os.close(descriptor)


class MemoryShard:
    def __init__(self, n_rows: int, width: int) -> None:
        self._rows = np.empty((n_rows, width), np.float32)

    def reserve_rows(self, row_count: int) -> None:
        self._rows = np.empty((row_count, self._rows.shape[1]), np.float32)

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        self._rows[start : start + len(rows)] = rows

    def read_spans(self, spans: np.ndarray) -> np.ndarray:
        return np.concatenate([self._rows[start:stop] for start, stop in spans.tolist()])

    def map_rows(self, row_count: int) -> np.ndarray:
        return self._rows

    def release(self) -> None:
        """Nothing is mapped."""

    def discard_rows(self) -> None:
        self._rows = self._rows[:0].copy()


class FileShard:
    """Pickles as its path."""

    def __init__(self, path: Path, width: int) -> None:
        self.path, self._width = path, width
        self._map: mmap.mmap | None = None
        self._touched_bytes = 0

    def __reduce__(self) -> tuple[type, tuple[Path, int]]:
        return FileShard, (self.path, self._width)

    def reserve_rows(self, row_count: int) -> None:
        """Create the file before any worker looks for it: an NFS client caches that it was missing."""
        self.path.touch(0o600)

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        write_bytes(self.path, rows, start * self._width * 4)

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

    def map_rows(self, row_count: int) -> np.ndarray:
        """Return all rows, of which the caller will read about `row_count`. Call this only once all writing is done."""
        if self._map is None:
            with open(self.path, "rb") as file:  # private and so writable, as one compiled signature serves both shards
                self._map = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
        if self._touched_bytes > MAX_MAPPED_BYTES:
            self.release()
        self._touched_bytes += 4 * self._width * row_count
        return np.frombuffer(self._map, np.float32, len(self._map) // (4 * self._width) * self._width).reshape(
            -1, self._width
        )

    def release(self) -> None:
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
        self._touched_bytes = 0

    def discard_rows(self) -> None:
        self._map = None
        self.path.unlink(missing_ok=True)


type Shard = MemoryShard | FileShard
