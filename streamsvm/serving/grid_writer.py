"""Writing results to netCDF or Zarr: on the source's grid, or along one dimension if it has none."""

import math
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm._utils.atomic_write import supports_file_locks
from streamsvm._utils.optional_imports import import_optional
from streamsvm.io import Source
from streamsvm.io.grids.hyperslabs import Hyperslab, get_hyperslab_shape, iter_hyperslabs
from streamsvm.io.grids.table import GridTable
from streamsvm.io.selection import BLOCK_ROWS
from streamsvm.io.text_cache import get_disk_temp_directory
from streamsvm.serving.results import ArrayEncoder, Batches, ResultColumn, RowStream

_CHUNK_VALUES = 1 << 18


class _NetcdfOutput:
    """The netCDF library is not thread-safe, so each call holds xarray's lock."""

    def __init__(self, path: Path, coordinates: Any) -> None:
        coordinates.to_netcdf(path, engine="netcdf4")
        self._store = import_optional("xarray").backends.NetCDF4DataStore.open(str(path), "a")
        self.close = self._store.close

    def create_variable(self, name: str, sizes: dict[str, int], dtype: np.dtype, fill_value: Any) -> None:
        with self._store.lock:
            file = self._store.ds
            for dimension in [key for key in sizes if key not in file.dimensions]:
                file.createDimension(dimension, sizes[dimension])
            fill_value = None if dtype.kind == "O" else False if fill_value is None else fill_value
            file.createVariable(name, str if dtype.kind == "O" else dtype, tuple(sizes), fill_value=fill_value)

    def write_values(self, name: str, hyperslab: Hyperslab, values: np.ndarray) -> None:
        with self._store.lock:
            self._store.ds.variables[name][(*hyperslab, ...)] = values

    def set_attributes(self, name: str, attributes: dict[str, Any]) -> None:
        with self._store.lock:
            self._store.ds.variables[name].setncatts(attributes)


class _ZarrOutput:
    def __init__(self, path: Path, coordinates: Any) -> None:
        coordinates.to_zarr(path, consolidated=False)
        self._group, self._arrays = import_optional("zarr").open_group(path, mode="a"), dict[str, Any]()

    def create_variable(self, name: str, sizes: dict[str, int], dtype: np.dtype, fill_value: Any) -> None:
        shape = tuple(sizes.values())
        chunks = get_hyperslab_shape(next(iter_hyperslabs(shape, 0, min(math.prod(shape), _CHUNK_VALUES))))
        self._arrays[name] = self._group.create_array(
            name,
            shape=shape,
            dtype=str if dtype.kind == "O" else dtype,
            chunks=chunks,
            fill_value=fill_value,
            dimension_names=tuple(sizes),
        )

    def write_values(self, name: str, hyperslab: Hyperslab, values: np.ndarray) -> None:
        self._arrays[name][(*hyperslab, ...)] = values

    def set_attributes(self, name: str, attributes: dict[str, Any]) -> None:
        self._arrays[name].attrs.update({key: np.asarray(value).tolist() for key, value in attributes.items()})

    def close(self) -> None:
        with warnings.catch_warnings():  # xarray warns without this metadata, and zarr that it is not yet a standard
            warnings.filterwarnings("ignore", "Consolidated metadata")
            import_optional("zarr").consolidate_metadata(self._group.store)


def check_grid_source(source: Source) -> None:
    if len(source.parts) > 1 and any(len(getattr(part.table, "row_sizes", ())) > 1 for part in source.parts):
        raise ValueError(
            f"{source.name} holds several grids, and a netCDF or Zarr output holds one: predict each file separately, "
            "pass xarray.open_mfdataset(...), or write Parquet"
        )


def write_netcdf(path: Path, batches: Batches, source: Source) -> None:
    if supports_file_locks(path.parent):
        return _write_grid(_NetcdfOutput, path, batches, source)
    with tempfile.TemporaryDirectory(dir=get_disk_temp_directory()) as directory:  # the library always locks its file
        _write_grid(_NetcdfOutput, Path(directory, path.name), batches, source)
        shutil.copyfile(Path(directory, path.name), path)


def write_zarr(path: Path, batches: Batches, source: Source) -> None:
    _write_grid(_ZarrOutput, path, batches, source)


def _write_grid(output_type: type, path: Path, batches: Batches, source: Source) -> None:
    table, batches = source.parts[0].table, iter(batches)
    grid = table if isinstance(table, GridTable) and len(source.parts) == 1 else None
    sizes, selection = (grid.row_sizes, source.selection) if grid else ({"row": source.n_rows}, None)
    shape, cell_count, first_batch = tuple(sizes.values()), math.prod(sizes.values()), next(batches)
    cell_indices = RowStream(
        start + np.flatnonzero(selection.get_mask(start, stop)) if selection else np.arange(start, stop)
        for start in range(0, cell_count, BLOCK_ROWS)
        for stop in [min(start + BLOCK_ROWS, cell_count)]
    )
    references = {}
    if grid:
        auxiliary_names = [name for name in grid.coordinate_names if name in grid.auxiliary_coordinates]
        references = {"coordinates": " ".join(auxiliary_names), "grid_mapping": " ".join(grid.grid_mappings[:1])}
    # A kept coordinate is already in the output.
    columns = [
        column for column in first_batch if not (grid and column.source_column and column.name in grid.coordinate_names)
    ]
    encoders = {column.name: ArrayEncoder(column, has_gaps=selection is not None) for column in columns}
    matrices = [column for column in columns if column.values.ndim == 2]
    dimensions = {column.name: f"{column.name}_output" if len(matrices) > 1 else "output" for column in matrices}
    with _create_output(output_type, path, grid, {dimensions[column.name]: column for column in matrices}) as output:
        for column, encoder in zip(columns, encoders.values(), strict=True):
            dtype = np.dtype(np.int8) if encoder.dtype.kind == "b" else encoder.dtype
            needs_fill = selection or dtype.kind not in "iu"
            column_sizes = sizes | (
                {dimensions[column.name]: column.values.shape[1]} if column.name in dimensions else {}
            )
            output.create_variable(column.name, column_sizes, dtype, encoder.fill_value if needs_fill else None)
        for batch in chain([first_batch], batches):
            indices = cell_indices.take_rows(len(batch[0].values))
            for name, values, *_ in batch:
                if name in encoders:
                    _write_cells(
                        output, name, shape, indices, encoders[name].encode_values(values), encoders[name].fill_value
                    )
        for name, encoder in encoders.items():
            attributes = encoder.get_attributes("missing_value")
            if encoder.dtype.kind == "b" and not attributes:
                attributes = {"dtype": "bool"}  # xarray's convention
            output.set_attributes(name, attributes | {key: value for key, value in references.items() if value})


@contextmanager
def _create_output(
    output_type: type, path: Path, grid: GridTable | None, matrices: dict[str, ResultColumn]
) -> Iterator[Any]:
    """Yield an output that holds the grid's coordinates, and each matrix's column labels along its dimension."""
    coordinates, large_names = {}, []
    for dimension, matrix in matrices.items():
        labels = np.array(range(matrix.values.shape[1]) if matrix.labels is None else matrix.labels)
        coordinates[dimension] = (
            dimension,
            labels if labels.dtype.kind in "iuf" else labels.astype(str).astype(object),
        )
    if grid:
        with grid.open_contents() as (arrays, _):
            for name in grid.coordinate_names:
                if arrays[name].size > _CHUNK_VALUES and arrays[name].dtype.kind in "iuf":  # xarray would load it whole
                    large_names.append(name)
                else:
                    coordinates[name] = _copy_coordinate(arrays[name])
    with closing(output_type(path, import_optional("xarray").Dataset(coordinates))) as output:
        for name in large_names:
            assert grid is not None
            with grid.open_contents() as (arrays, _):
                array = arrays[name]
                output.create_variable(name, dict(array.sizes), array.dtype, None)
                output.set_attributes(name, array.attrs)
                for start in range(0, array.size, _CHUNK_VALUES):
                    for hyperslab in iter_hyperslabs(array.shape, start, min(start + _CHUNK_VALUES, array.size)):
                        output.write_values(name, hyperslab, array[hyperslab].values)
        yield output


def _copy_coordinate(variable: Any) -> Any:
    """Chunks and codecs do not carry over to another format."""
    copy = variable.to_base_variable().compute()
    copy.encoding = {key: value for key, value in variable.encoding.items() if key in ("units", "calendar", "bounds")}
    return copy


def _write_cells(
    output: Any, name: str, shape: tuple, indices: np.ndarray, values: np.ndarray, fill_value: Any
) -> None:
    """Write `values` at the ascending flat `indices`, and `fill_value` between them."""
    values = values.astype(np.int8) if values.dtype == bool else values
    for start in np.unique(indices // _CHUNK_VALUES * _CHUNK_VALUES).tolist():  # a selection may leave long gaps
        rows = slice(*np.searchsorted(indices, [start, start + _CHUNK_VALUES]))
        first, last = indices[rows][[0, -1]].tolist()
        cells = np.full((last + 1 - first, *values.shape[1:]), fill_value, values.dtype)
        cells[indices[rows] - first] = values[rows]
        for hyperslab in iter_hyperslabs(shape, first, last + 1):
            count = math.prod(lengths := get_hyperslab_shape(hyperslab))
            output.write_values(name, hyperslab, cells[:count].reshape((*lengths, *cells.shape[1:])))
            cells = cells[count:]
