"""The model file: HDF5, with a header in its user block so that it is verified before any library parses it."""

import io
import json
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
import xxhash

from streamsvm._utils.atomic_write import replace_file_atomically, require_space
from streamsvm.model.region_buffer import RegionBuffer, copy_region_buffer, read_region_buffer

FORMAT_VERSION = 3
MAGIC = b"streamsvm model\n"
HEADER = struct.Struct("<16sQQQQ")  # magic, version, file size, and the offset and size of the region models
_CHECKSUM_SIZE = 16
_BLOCK_BYTES = 1 << 20


class ModelFileContents(NamedTuple):
    description: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    blobs: RegionBuffer
    format_version: int

    def get_array(self, name: str, dtype: Any, *shape: int | None) -> np.ndarray:
        """Return an array after checking its type and shape, in which None is any length."""
        stored = self.arrays[name]
        has_shape = stored.ndim == len(shape) and all(a in (b, None) for a, b in zip(shape, stored.shape, strict=True))
        if stored.dtype != dtype or not has_shape:
            raise ValueError(f"{name} has dtype {stored.dtype} and shape {stored.shape}; expected {dtype} and {shape}")
        return np.ascontiguousarray(stored, dtype)


def write_model(path: str | os.PathLike, contents: ModelFileContents) -> None:
    n_bytes = contents.blobs.words.nbytes
    with replace_file_atomically(path) as partial:
        require_space(partial.parent, n_bytes + sum(array.nbytes for array in contents.arrays.values()) + _BLOCK_BYTES)
        offset = _write_datasets(partial, contents)
        with open(partial, "r+b") as raw:
            write_header(raw, offset, n_bytes)


def encode_model_file(contents: ModelFileContents) -> bytes:
    """Return the bytes of a model file."""
    raw = io.BytesIO()
    write_header(raw, _write_datasets(raw, contents), contents.blobs.words.nbytes)
    return raw.getvalue()


def _write_datasets(destination: Path | IO[bytes], contents: ModelFileContents) -> int:
    """Write the HDF5 part, and return the byte offset of the region models."""
    with h5py.File(
        destination, "w", locking=False, userblock_size=512, alignment_threshold=64, alignment_interval=64
    ) as file:
        file["description"] = np.frombuffer(json.dumps(contents.description).encode(), np.uint8)
        for name, array in contents.arrays.items():
            file[f"index/{name}"] = array
        regions, start = file.create_dataset("regions", contents.blobs.words.shape, "<f4"), 0
        for block in contents.blobs.iter_blocks():
            regions[start : start + len(block)] = block
            start += len(block)
        return regions.id.get_offset()


def write_header(raw: IO[bytes], offset: int, n_bytes: int) -> None:
    """Write the header, given the byte offset and size of the region models."""
    header = HEADER.pack(MAGIC, FORMAT_VERSION, raw.seek(0, os.SEEK_END), offset, n_bytes)
    checksum = _compute_checksum(raw, header)
    raw.seek(0)
    raw.write(header + checksum)


def read_model(path: str | os.PathLike) -> ModelFileContents:
    """Read a model file. A large model's regions are read on first use."""
    with open(Path(path).expanduser(), "rb") as raw:
        return _read_contents(
            raw, str(path), lambda offset, size, index: read_region_buffer(raw, offset, size // 4, index)
        )


def decode_model_file(data: bytes, name: str) -> ModelFileContents:
    """Read the bytes of a model file. `name` identifies them in error messages."""
    view = memoryview(data)
    return _read_contents(io.BytesIO(data), name, lambda offset, size, _: copy_region_buffer(view[offset:][:size]))


def _read_contents(
    raw: IO[bytes], name: str, read_regions: Callable[[int, int, dict], RegionBuffer]
) -> ModelFileContents:
    """Verify everything except the region models, whose checksums are in the index."""
    header, checksum = raw.read(HEADER.size), raw.read(_CHECKSUM_SIZE)
    if len(header) < HEADER.size or not header.startswith(MAGIC):
        raise ValueError(f"{name} is not a streamsvm model file, or its header is damaged")
    _, version, size, offset, n_bytes = HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has model format {version}, and this streamsvm reads formats up to {FORMAT_VERSION}: "
            "upgrade streamsvm"
        )
    if (actual_size := raw.seek(0, os.SEEK_END)) != size:
        raise ValueError(f"{name} is damaged: it has {actual_size:,} bytes, and was saved with {size:,}")
    if offset + n_bytes > size or offset % 4 or n_bytes % 4:
        raise ValueError(f"{name} is damaged: {n_bytes:,} bytes at offset {offset:,} is not a valid region range")
    if _compute_checksum(raw, header) != checksum:
        raise ValueError(f"{name} is damaged or was edited: its checksum does not match")
    try:
        with h5py.File(raw, "r") as file:
            description = json.loads(_read_contiguous_array(file, "description", size).tobytes())
            arrays = {key: _read_contiguous_array(file, f"index/{key}", size) for key in _get_hard_link(file, "index")}
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a valid model: {error}") from error
    return ModelFileContents(description, arrays, read_regions(offset, n_bytes, arrays), version)


def _get_hard_link(file: h5py.File, name: str) -> Any:
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{name!r} is missing or is not a hard link")
    return file[name]


def _read_contiguous_array(file: h5py.File, name: str, file_size: int) -> np.ndarray:
    """Read a contiguous array that is stored in this file."""
    dataset = _get_hard_link(file, name)
    is_contiguous = isinstance(dataset, h5py.Dataset) and not (dataset.chunks or dataset.external or dataset.is_virtual)
    if not is_contiguous:
        raise ValueError(f"{name!r} is not a contiguous dataset in this file")
    if dataset.dtype.hasobject:
        raise ValueError(f"{name!r} has an object dtype")
    if dataset.nbytes > file_size:
        raise ValueError(f"{name!r} has {dataset.nbytes:,} bytes, and the file has {file_size:,}")
    return np.asarray(dataset[()])


def _compute_checksum(raw: IO[bytes], header: bytes) -> bytes:
    _, _, size, offset, n_bytes = HEADER.unpack(header)
    digest = xxhash.xxh3_128(header)
    for start, stop in ((HEADER.size + _CHECKSUM_SIZE, offset), (offset + n_bytes, size)):
        raw.seek(start)
        for position in range(start, stop, _BLOCK_BYTES):
            digest.update(raw.read(min(_BLOCK_BYTES, stop - position)))
    return digest.digest()
