"""Opening netCDF files, Zarr stores and xarray datasets as lazy xarray variables."""

import posixpath
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.grids.table import GridTable
from streamsvm.io.grids.variables import Contents, decode_dataset, decode_store
from streamsvm.io.locations import LocalFile, Location, parse_path
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import format_names

_CHUNK_CACHE_BYTES = 1 << 20  # per variable; reads are buffered in whole chunks instead


def is_xarray_dataset(X: object) -> bool:
    return isinstance(X, getattr(sys.modules.get("xarray"), "Dataset", ()))


def open_dataset_table(dataset: Any, options: ReadOptions) -> GridTable:
    source = dataset.encoding.get("source")
    location = parse_path(source) if isinstance(source, str) and "://" not in source else None  # never overwritten
    open_contents: Callable = partial(nullcontext, decode_dataset(dataset))
    table = GridTable("X", location, open_contents, "", options.X, options)
    table.is_readable_by_workers = False  # its pickle may hold rows, or the credentials of a store
    return table


def open_netcdf_table(location: LocalFile, options: ReadOptions) -> GridTable:
    with _open_netcdf_store(location, "/") as store, store.lock:
        groups = [store.ds]
        for group in groups:
            groups += group.groups.values()
        names_by_group = {group.path: list(group.variables) for group in groups if group.variables}
        if store.format.startswith("NETCDF3"):  # the library reads past the end of such a file as zeros
            expected_size = sum(variable.size * variable.dtype.itemsize for variable in store.ds.variables.values())
            if location.path.stat().st_size < expected_size:
                raise ValueError(f"{location.name} is truncated: its variables need {expected_size:,} bytes")
    return _open_group(location, _open_netcdf_contents, names_by_group, options)


def open_zarr_table(location: Location, options: ReadOptions) -> GridTable:
    names_by_group: dict[str, list[str]] = {}
    with _open_zarr_group(location, "/") as root:
        members = root.members(max_depth=None)
    for path, member in members:
        if hasattr(member, "shape"):
            names_by_group.setdefault(posixpath.dirname(f"/{path}"), []).append(posixpath.basename(path))
    return _open_group(location, _open_zarr_contents, names_by_group, options)


def _open_group(location: Location, open_contents: Callable, names_by_group: dict, options: ReadOptions) -> GridTable:
    """X names a group or a matrix. The default is the root if it has variables, or else the only group that has."""
    group, matrix_name = posixpath.normpath("/" + (options.X or "").lstrip("/")), None
    if options.X is None and group not in names_by_group:
        if len(names_by_group) != 1:
            raise ValueError(f"{location.name}: choose a group with X=, from {format_names(names_by_group)}")
        (group,) = names_by_group
    elif group not in names_by_group:
        group, matrix_name = posixpath.split(group)
        if matrix_name not in names_by_group.get(group, ()):
            paths = (posixpath.join(key, name)[1:] for key, names in names_by_group.items() for name in names)
            raise ValueError(f"{location.name} has no variable or group {options.X!r}. It holds: {format_names(paths)}")
    return GridTable(location.name, location, partial(open_contents, location, group), group, matrix_name, options)


@contextmanager
def _open_netcdf_store(location: LocalFile, group: str) -> Iterator[Any]:
    xarray, _ = (import_optional(name, "Reading netCDF") for name in ("xarray", "netCDF4"))
    try:
        with closing(xarray.backends.NetCDF4DataStore.open(str(location.path), group=group)) as store:
            yield store
    except (OSError, RuntimeError) as error:
        if (getattr(error, "errno", None) or 0) > 0:  # the library's own codes are negative
            raise
        advice = "On a file system without locks, set HDF5_USE_FILE_LOCKING=FALSE"
        raise ValueError(f"{location.name} is damaged, incomplete or open for writing: {error}. {advice}") from error


@contextmanager
def _open_netcdf_contents(location: LocalFile, group: str) -> Iterator[Contents]:
    with _open_netcdf_store(location, group) as store:
        with store.lock:
            for variable in store.ds.variables.values():
                if isinstance(variable.chunking(), list):
                    variable.set_var_chunk_cache(_CHUNK_CACHE_BYTES)
        yield decode_store(store)


@contextmanager
def _open_zarr_group(location: Location, group: str) -> Iterator[Any]:
    zarr = import_optional("zarr", "Reading Zarr")
    with location.report_errors():
        store = location.path or zarr.storage.FsspecStore.from_mapper(
            location.file_system.get_mapper(location.key),  # type: ignore[union-attr]
            read_only=True,
        )
        try:
            yield zarr.open_group(store, mode="r", path=group.lstrip("/"))
        except (KeyError, RuntimeError, TypeError, zarr.errors.BaseZarrError) as error:
            raise ValueError(f"{location.name} is damaged, or is not a Zarr store of xarray: {error}") from error


@contextmanager
def _open_zarr_contents(location: Location, group: str) -> Iterator[Contents]:
    backends = import_optional("xarray", "Reading Zarr").backends
    with _open_zarr_group(location, group) as zarr_group:
        store = backends.ZarrStore(zarr_group, "r", use_zarr_fill_value_as_mask=zarr_group.metadata.zarr_format == 2)
        for name, array in store.arrays():
            if "pickle" in str(array.metadata.to_dict() | {"attributes": None, "dimension_names": None}).lower():
                raise ValueError(f"{location.name}: {name!r} is a pickle, which is never opened as it can run code")
        variables, coordinate_names = decode_store(store)
        yield Contents(dict(sorted(variables.items())), coordinate_names)  # a store lists its arrays in any order
