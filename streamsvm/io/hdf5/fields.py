"""Reading rows from one HDF5 dataset."""

import math
from typing import NamedTuple

import h5py
import numpy as np

from streamsvm.io.hdf5.storage import check_stored, count_chunks
from streamsvm.io.table import RowReader, buffer_reads
from streamsvm.io.values import apply_mask

MAX_CACHE_BYTES = 64 << 20


class Field(NamedTuple):
    """A dataset, read as a vector, a matrix or records."""

    path: str
    shape: tuple[int, ...]
    transposed: bool = False  # its rows lie along the last axis

    @property
    def n_rows(self) -> int:
        return self.shape[-1 if self.transposed else 0]

    def create_reader(self, file: h5py.File) -> RowReader:
        node, axis = file.get(self.path), len(self.shape) - 1 if self.transposed else 0
        shape = list(getattr(node, "shape", ()))
        if len(shape) == len(self.shape) and node.maxshape[axis] is None:  # a writer may have appended rows
            shape[axis] = min(shape[axis], self.n_rows)
        if tuple(shape) != self.shape:
            raise ValueError(f"{file.filename} has changed since it was opened: {self.path} has another shape")
        check_stored(node)
        access, block_size = h5py.h5p.create(h5py.h5p.DATASET_ACCESS), None
        if node.chunks:
            # Cache the chunks that one row crosses, so that each is decompressed once. HDF5 decompresses a chunk
            # whole, so one chunk is cached at any size. If several do not fit, rows are read in large blocks.
            chunk_count = math.prod(count_chunks(node)) // max(count_chunks(node)[axis], 1)
            chunk_bytes = math.prod(node.chunks) * node.id.get_type().get_size()
            if chunk_count <= 1 or chunk_count * chunk_bytes <= MAX_CACHE_BYTES:
                access.set_chunk_cache(min(100 * chunk_count + 1, 100_003), chunk_count * chunk_bytes, 1.0)
            else:
                block_size = max(
                    1, node.chunks[axis] * max(MAX_CACHE_BYTES, chunk_bytes) // (chunk_count * chunk_bytes)
                )
        del node  # HDF5 ignores the cache size of a dataset that is already open
        dataset = h5py.Dataset(h5py.h5d.open(file.id, self.path.encode(), access), readonly=True)

        def read_range(start: int, stop: int) -> np.ndarray:
            return dataset[:, start:stop].T if self.transposed else read_rows(dataset, start, stop)

        return buffer_reads(read_range, range(0, self.n_rows, block_size), self.n_rows) if block_size else read_range


class MaskedField(NamedTuple):
    """Two vectors: values, and whether each is missing."""

    values: Field
    mask: Field

    @property
    def n_rows(self) -> int:
        return self.values.n_rows

    def create_reader(self, file: h5py.File) -> RowReader:
        read_values, read_mask = self.values.create_reader(file), self.mask.create_reader(file)

        def read_range(start: int, stop: int) -> np.ndarray:
            raw, missing = read_values(start, stop), read_mask(start, stop).astype(bool)
            return np.where(missing, b"", raw) if raw.dtype.kind in "OS" else apply_mask(raw, missing)

        return read_range


def read_rows(dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
    stored_type = dataset.id.get_type()
    if dataset.dtype.hasobject or stored_type.get_class() not in (h5py.h5t.COMPOUND, h5py.h5t.BITFIELD):
        return dataset[start:stop]
    # Requesting the file's type skips a slow conversion, which HDF5 cannot do at all for PyTables' Booleans.
    rows = np.empty((stop - start, *dataset.shape[1:]), dataset.dtype)
    if rows.itemsize != stored_type.get_size():
        return dataset[start:stop]
    space = dataset.id.get_space()
    space.select_hyperslab((start,) + (0,) * (rows.ndim - 1), rows.shape)
    dataset.id.read(h5py.h5s.create_simple(rows.shape), space, rows, stored_type)
    return rows


def get_text_attribute(node: h5py.HLObject, name: str) -> str:
    """Return a text attribute, or "" if there is none."""
    value = node.attrs.get(name)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""
