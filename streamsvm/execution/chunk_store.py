"""The source's rows without loss, chunk by chunk, so that it is read once and every later pass is fast.

A file is named by the hash of its contents. So runs on the same rows share it, and may write it at the same time.
"""

import json
import mmap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from streamsvm.execution.shards import write_bytes
from streamsvm.io import Chunk

_ALIGNMENT = 64


class StoredChunk(NamedTuple):
    digest: str
    description: str  # JSON: the width of sparse features or null, then each array's dtype and shape
    row_count: int


def _list_arrays(chunk: Chunk) -> tuple[int | None, list[np.ndarray | None]]:
    features, *others = chunk
    if isinstance(features, np.ndarray):
        return None, [features, *others]
    return features.shape[1], [features.data, features.indices, features.indptr, *others]


def _hash_arrays(arrays: list[np.ndarray | None], description: str) -> str:
    digest = xxhash.xxh3_128(description.encode())
    for array in arrays:
        digest.update(b"" if array is None else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class ChunkStore:
    """Holds chunks in `directory`, or without one in memory."""

    def __init__(self, directory: Path | None) -> None:
        self.directory, self._chunks = directory, dict[str, Chunk]()

    def write_chunk(self, chunk: Chunk) -> StoredChunk:
        sparse_width, arrays = _list_arrays(chunk)
        description = json.dumps(
            [sparse_width, *(array is not None and [array.dtype.str, array.shape] for array in arrays)]
        )
        stored, offset = StoredChunk(_hash_arrays(arrays, description), description, chunk.row_count), 0
        if self.directory is None:
            self._chunks[stored.digest] = chunk
        elif not self.is_intact(stored):
            for array in filter(lambda array: array is not None, arrays):
                assert array is not None
                write_bytes(self.get_path(stored), np.ascontiguousarray(array), offset)
                offset += array.nbytes + -array.nbytes % _ALIGNMENT
        return stored

    def get_path(self, stored: StoredChunk) -> Path:
        assert self.directory is not None
        return self.directory / f"{stored.digest}.chunk"

    def read_chunk(self, stored: StoredChunk) -> Chunk:
        """The arrays map the file, whose pages are released along with them."""
        if self.directory is None:
            return self._chunks[stored.digest]
        with open(self.get_path(stored), "rb") as file:  # private and so writable, as the arrays in memory are
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
        (sparse_width, *specifications), arrays, offset = json.loads(stored.description), [], 0
        for specification in specifications:
            if specification:
                dtype, shape = np.dtype(specification[0]), specification[1]
                count = int(np.prod(shape))
                array = np.frombuffer(buffer, dtype, count, offset if count else 0).reshape(shape)
                offset += array.nbytes + -array.nbytes % _ALIGNMENT
            arrays.append(array if specification else None)
        if sparse_width is not None:
            from scipy.sparse import csr_array  # deferred: workers on dense rows have no use for SciPy

            arrays[:3] = [csr_array(tuple(arrays[:3]), shape=(stored.row_count, sparse_width))]
        return Chunk._make(arrays)

    def is_intact(self, stored: StoredChunk) -> bool:
        with suppress(FileNotFoundError, ValueError):  # a truncated file is too short for its arrays
            return _hash_arrays(_list_arrays(self.read_chunk(stored))[1], stored.description) == stored.digest
        return False
