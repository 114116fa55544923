"""The packed region models of one fitted model, in memory or mapped from an anonymous temporary file.

A model file is never mapped: another process could truncate or overwrite it under running compiled code.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from streamsvm._utils.atomic_write import annotate_disk_full_error
from streamsvm._utils.compiled import allocate_aligned_zeros

RESIDENT_BYTES = 32 << 20
"""Of a mapped model larger than this, about this much stays in memory."""

_BLOCK_WORDS = 1 << 20


class RegionBuffer:
    """A read-only array of 4-byte words."""

    def __init__(self, words: np.ndarray, mapping: mmap.mmap | None = None) -> None:
        self.words, self._mapping = words.view(), mapping
        self.words.flags.writeable = False  # as mapped ones are, so that one compiled signature serves both
        self._is_releasable = mapping is not None and words.nbytes > RESIDENT_BYTES

    def load_regions(self, regions: range) -> range:
        """Make `words` valid for the first of `regions` or raise, and return the leading ones that are valid."""
        return regions

    def release(self) -> None:
        if self._mapping is not None and self._is_releasable:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def iter_blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.words), _BLOCK_WORDS):
            yield self.words[start : start + _BLOCK_WORDS]
            self.release()


class _LazyRegionBuffer(RegionBuffer):
    """Copies each region from the model file on first use. Concurrent copies are safe: they write equal bytes."""

    def __init__(self, file: IO[bytes], offset: int, n_words: int, index: Mapping[str, np.ndarray]) -> None:
        self._name, self._offset, self._index = file.name, offset, index
        self._loaded_regions: set[int] = set()
        self._descriptor = self._duplicate_descriptor(file)
        self._copy_descriptor: int | None = None
        try:
            with tempfile.TemporaryFile() as copy:
                copy.truncate(4 * n_words)
                self._copy_descriptor = self._duplicate_descriptor(copy)
                mapping = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
            super().__init__(np.frombuffer(mapping, np.float32), mapping)
        except FileNotFoundError:  # no temporary directory is writable, so the copies stay in memory
            self._memory = mmap.mmap(-1, 4 * n_words)
            super().__init__(np.frombuffer(self._memory, np.float32))

    def _duplicate_descriptor(self, file: IO[bytes]) -> int:
        descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor).atexit = False  # daemon threads may still predict at exit
        return descriptor

    def load_regions(self, regions: range) -> range:
        if self._loaded_regions.issuperset(regions):
            return regions
        start = 4 * int((starts := self._index["starts"][regions.start : regions.stop + 1])[0])
        data = memoryview(os.pread(self._descriptor, 4 * int(starts[-1]) - start, self._offset + start))
        if not (count := count_intact_regions(data, starts, self._index["checksums"][regions.start :])):
            raise ValueError(
                f"Region {regions.start} of {self._name} is damaged, or the file was overwritten after loading: "
                "its checksum does not match"
            )
        regions, stop = regions[:count], 4 * int(starts[count])
        data = data[: stop - start]
        if self._copy_descriptor is None:
            self._memory[start:stop] = data
        else:
            with annotate_disk_full_error(Path(tempfile.gettempdir())):
                while data:
                    data = data[os.pwrite(self._copy_descriptor, data, stop - len(data)) :]
        self._loaded_regions.update(regions)
        return regions

    def iter_blocks(self) -> Iterator[np.ndarray]:
        for region in range(len(self._index["checksums"])):
            self.load_regions(range(region, region + 1))
        return super().iter_blocks()


def count_intact_regions(data: memoryview, starts: np.ndarray, checksums: np.ndarray) -> int:
    """Count the leading regions whose checksums match. `data` holds bytes, from the word `starts[0]` on."""
    bounds = pairwise((4 * (starts - starts[0])).tolist())
    for index, ((start, stop), checksum) in enumerate(zip(bounds, checksums[: len(starts)].tolist(), strict=False)):
        if xxhash.xxh3_64_intdigest(data[start:stop]) != checksum:
            return index
    return len(starts) - 1


def read_region_buffer(file: IO[bytes], offset: int, n_words: int, index: Mapping[str, np.ndarray]) -> RegionBuffer:
    """Read a small model at once, and a large one by region. `index` holds the arrays `starts` and `checksums`."""
    if 4 * n_words > RESIDENT_BYTES:
        return _LazyRegionBuffer(file, offset, n_words, index)
    words = allocate_aligned_zeros(n_words)
    os.preadv(file.fileno(), [words.data], offset)  # after a short read, the regions' checksums do not match
    return RegionBuffer(words)


def map_region_buffer(file: IO[bytes], offset: int, n_words: int) -> RegionBuffer:
    """The mapping outlives both the open file and its name."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return RegionBuffer(np.frombuffer(mapping, np.float32, n_words, offset), mapping)


def collect_region_buffer(parts: Iterable[bytes | memoryview], n_words: int, directory: Path | None) -> RegionBuffer:
    """Join the parts in memory or, given `directory`, in an anonymous temporary file there."""
    if directory is None:
        words, start = allocate_aligned_zeros(n_words), 0
        for part in parts:
            words[start : start + len(part) // 4] = np.frombuffer(part, np.float32)
            start += len(part) // 4
        return RegionBuffer(words)
    with annotate_disk_full_error(directory), tempfile.TemporaryFile(dir=directory) as file:
        file.writelines(parts)
        file.flush()
        return map_region_buffer(file, 0, n_words)


def copy_region_buffer(data: bytes | memoryview) -> RegionBuffer:
    return collect_region_buffer([data], len(data) // 4, None)
