"""A cache of parsed text in an unnamed temporary file, which is deleted however the process ends."""

import json
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from streamsvm._utils.atomic_write import annotate_disk_full_error

CacheEntry = tuple[int, int]  # offset and size of an index of arrays


class TextCache:
    """Lists of arrays, written by one thread and then read by any. A file is made on the first write."""

    def __init__(self) -> None:
        self._directory = get_disk_temp_directory()
        self._descriptor: int | None = None
        self._end = 0

    def write_arrays(self, arrays: Sequence[np.ndarray]) -> CacheEntry:
        index = [(array.dtype.str, len(array), self._append_bytes(array.tobytes())) for array in arrays]
        encoded = json.dumps(index).encode()
        return self._append_bytes(encoded), len(encoded)

    def read_arrays(self, entry: CacheEntry, positions: Sequence[int]) -> list[np.ndarray]:
        index = json.loads(self._read_into(np.empty(entry[1], np.uint8), entry[0]).tobytes())
        return [
            self._read_into(np.empty(length, dtype), offset)
            for dtype, length, offset in (index[position] for position in positions)
        ]

    def _append_bytes(self, data: bytes) -> int:
        offset = self._end
        with annotate_disk_full_error(self._directory):
            if self._descriptor is None:
                with tempfile.TemporaryFile(dir=self._directory) as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            while self._end < offset + len(data):
                self._end += os.pwrite(self._descriptor, memoryview(data)[self._end - offset :], self._end)
        return offset

    def _read_into(self, array: np.ndarray, offset: int) -> np.ndarray:
        assert self._descriptor is not None
        if os.preadv(self._descriptor, [array.view(np.uint8).data], offset) != array.nbytes:
            raise OSError(f"A temporary file in {self._directory} is shorter than it was written")
        return array


def get_disk_temp_directory() -> Path:
    """The system's temporary directory, or /var/tmp where that one is held in memory."""
    directory = Path(tempfile.gettempdir()).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)]
    in_memory = mounts and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
    return Path("/var/tmp") if in_memory and os.access("/var/tmp", os.W_OK) else directory
