"""Unnamed temporary files, which are deleted however the process ends, and a cache of parsed text in one."""

import os
import pickle
import tempfile
import weakref
from pathlib import Path
from typing import Any

import psutil

from streamsvm._utils.atomic_write import annotate_disk_full_error

type CacheEntry = tuple[int, int]  # size and offset


class TextCache:
    """Values that are written by one thread and then read by any. No other process can open the file by name."""

    def __init__(self) -> None:
        self._directory, self._descriptor = get_disk_temp_directory(), open_unnamed_file(self)

    def write_value(self, value: Any) -> CacheEntry:
        with annotate_disk_full_error(self._directory), open(self._descriptor, "ab", closefd=False) as file:
            offset = file.tell()
            pickle.dump(value, file)
            return file.tell() - offset, offset

    def read_value(self, entry: CacheEntry) -> Any:
        return pickle.loads(os.pread(self._descriptor, *entry))


def open_unnamed_file(owner: object) -> int:
    """Return the descriptor of a new file, which is closed when `owner` is collected."""
    with tempfile.TemporaryFile(dir=get_disk_temp_directory()) as file:
        descriptor = os.dup(file.fileno())
    weakref.finalize(owner, os.close, descriptor)
    return descriptor


def get_disk_temp_directory() -> Path:
    """The system's temporary directory, or /var/tmp where that one is held in memory."""
    directory = Path(tempfile.gettempdir()).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)]
    in_memory = mounts and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
    return Path("/var/tmp") if in_memory and os.access("/var/tmp", os.W_OK) else directory
