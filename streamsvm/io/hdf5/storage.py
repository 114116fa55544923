"""Detecting data that HDF5 would silently read as fill values."""

import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from streamsvm._utils.optional_imports import import_optional

_MAX_VIRTUAL_DEPTH = 8
_SCAN_BYTES = 8 << 20


def check_stored(dataset: h5py.Dataset, depth: int = 0) -> None:
    label = f"{dataset.file.filename}: dataset {dataset.name}"
    if not dataset.size:
        return
    if dataset.is_virtual:
        _check_virtual_sources(dataset, label, depth)
    elif dataset.chunks:
        _check_filters(dataset, label)
        written, expected = dataset.id.get_num_chunks(), math.prod(count_chunks(dataset))
        if written < expected:
            raise ValueError(f"{label} is incomplete: {expected - written} of its {expected} chunks were never written")
    elif dataset.external:
        raise ValueError(f"{label} keeps its values in raw external files, which are not read")
    elif not dataset.id.get_storage_size():
        raise ValueError(f"{label} was never written")


def count_chunks(dataset: h5py.Dataset) -> list[int]:
    return [-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True)]


def find_fill_suffix(file: h5py.File, fields: Collection[Any], row_count: int, block_size: int) -> int:
    """Return the first row from which contiguous `fields` hold only their fill values."""
    datasets = {field: file.get(field.path) for field in fields}
    if any(
        dataset is None or dataset.chunks or dataset.is_virtual or dataset.dtype.hasobject
        for dataset in datasets.values()
    ):
        return row_count
    readers = {field: field.create_reader(file) for field in fields}
    max_block_size = max(1, _SCAN_BYTES * row_count // sum(dataset.nbytes for dataset in datasets.values()))
    stop = row_count
    while stop:
        start = max(0, stop - min(block_size, max_block_size))
        has_data = np.zeros(stop - start, bool)
        for field, dataset in datasets.items():
            rows = np.ascontiguousarray(readers[field](start, stop))
            fill_bytes = np.frombuffer(np.array(dataset.fillvalue, rows.dtype).tobytes(), np.uint8)
            has_data |= (rows.view(np.uint8).reshape(len(rows), -1, rows.itemsize) != fill_bytes).any(axis=(1, 2))
        if has_data.any():
            return start + int(np.flatnonzero(has_data)[-1]) + 1
        stop, block_size = start, 2 * block_size
    return 0


def _check_filters(dataset: h5py.Dataset, label: str) -> None:
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            import_optional("hdf5plugin", f"{label} is compressed with HDF5 filter {code}, which")
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{label} needs HDF5 filter {code} ({name.decode(errors='replace')}), which is not installed"
            )


def _check_virtual_sources(dataset: h5py.Dataset, label: str, depth: int) -> None:
    if depth > _MAX_VIRTUAL_DEPTH:
        raise ValueError(f"{label} is virtual and refers to itself")
    mapped_space = None
    for space, file_name, name, source_space in dataset.virtual_sources():
        if (path := _resolve_source_path(Path(dataset.file.filename), file_name)) is None:
            raise ValueError(f"{label} is virtual, and its source file {file_name} is missing")
        with h5py.File(path, "r") as file:
            if not isinstance(source := file.get(name), h5py.Dataset):
                raise ValueError(f"{label} is virtual, and its source {name} is missing from {file_name}")
            check_stored(source, depth + 1)
            if source_space.get_select_type() == h5py.h5s.SEL_ALL:
                fits = source.size == space.get_select_npoints()
            else:
                last_index = source_space.get_select_bounds()[1]
                fits = len(last_index) == source.ndim and np.less(last_index, source.shape).all()
            if not fits:
                raise ValueError(
                    f"{label} is virtual, and its mapping does not fit its source {name} in {file_name}, "
                    f"which has shape {source.shape}"
                )
        if space.get_select_type() == h5py.h5s.SEL_ALL:
            space.select_hyperslab((0,) * dataset.ndim, dataset.shape)
        mapped_space = space if mapped_space is None else mapped_space.combine_select(space, h5py.h5s.SELECT_OR)
    mapped_count = 0 if mapped_space is None else mapped_space.get_select_npoints()
    if mapped_count < dataset.size:
        raise ValueError(f"{label} is virtual, and its sources cover only {mapped_count} of its {dataset.size} values")


def _resolve_source_path(virtual_path: Path, file_name: str) -> Path | None:
    """Search as HDF5 does: only an absolute path is retried without its directories."""
    if file_name == ".":
        return virtual_path
    path = Path(file_name)
    relative_path = Path(path.name) if path.is_absolute() else path
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(virtual_path.parent)).split(os.pathsep)
    directories = [*map(Path, filter(None, prefixes)), virtual_path.parent, Path(), virtual_path.resolve().parent]
    candidates = [path] * path.is_absolute() + [directory / relative_path for directory in directories]
    return next(filter(Path.is_file, candidates), None)
