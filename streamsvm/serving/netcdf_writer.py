"""Writing results to netCDF: on the source's grid, or along one dimension if it has none."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm._utils.optional_imports import import_optional
from streamsvm.io.netcdf.files import NETCDF_LOCK
from streamsvm.io.netcdf.grid import GridTable, get_hyperslab_shape, iter_hyperslabs
from streamsvm.io.selection import BLOCK_ROWS
from streamsvm.io.source import Source
from streamsvm.serving.results import Batches, ResultColumn, RowStream, convert_to_storable


def check_netcdf_source(source: Source) -> None:
    if len(source.parts) > 1 and any(len(getattr(part.table, "dimensions", ())) > 1 for part in source.parts):
        raise ValueError(
            f"{source.name} holds several grids, and a netCDF output holds one: predict each file separately, "
            "pass xarray.open_mfdataset(...), or write Parquet"
        )


def write_netcdf(path: Path, batches: Batches, source: Source) -> None:
    netcdf, grid = import_optional("netCDF4"), source.parts[0].table
    sizes, attributes, selection = {"row": source.n_rows}, {}, None
    if is_grid := isinstance(grid, GridTable) and len(source.parts) == 1:
        assert isinstance(grid, GridTable)
        grid.write_coordinates(path)
        sizes, selection = dict(zip(grid.dimensions, grid.shape, strict=True)), source.selection
        coordinates = [name for name in grid.coordinate_names if name in grid.auxiliary_coordinates]
        attributes = {"coordinates": " ".join(coordinates), "grid_mapping": " ".join(grid.grid_mappings[:1])}
    shape = tuple(sizes.values())
    cell_count = math.prod(shape)
    cell_indices = RowStream(
        start + np.flatnonzero(selection.get_mask(start, stop)) if selection else np.arange(start, stop)
        for start in range(0, cell_count, BLOCK_ROWS)
        for stop in [min(start + BLOCK_ROWS, cell_count)]
    )
    with NETCDF_LOCK, netcdf.Dataset(path, "a" if is_grid else "w") as file:
        for name in sizes.keys() - file.dimensions.keys():
            file.createDimension(name, sizes[name])
        coordinate_names = set(file.variables)
        for batch in batches:
            indices = cell_indices.take_rows(len(batch[0].values))
            for column in batch:
                if column.name in coordinate_names and column is not batch[-1]:
                    continue  # a kept coordinate is already in the file
                values, units = convert_to_storable(column.values)
                values = values.astype(np.int8) if values.dtype == bool else values
                if column.name not in file.variables:
                    _create_variable(file, column, values.dtype, tuple(sizes), attributes | {"units": units})
                _write_cells(file[column.name], shape, indices, values)


def _create_variable(file: Any, column: ResultColumn, dtype: np.dtype, dimensions: tuple, attributes: dict) -> None:
    if column.values.ndim == 2:
        labels = np.array(range(column.values.shape[1]) if column.labels is None else column.labels)
        labels = labels if labels.dtype.kind in "iuf" else labels.astype(str).astype(object)
        file.createDimension("output", len(labels))
        file.createVariable("output", str if labels.dtype == object else labels.dtype, ("output",))[:] = labels
        dimensions = (*dimensions, "output")
    if dtype.kind == "O":
        variable = file.createVariable(column.name, str, dimensions)
    else:
        fill_value = np.nan if dtype.kind == "f" else import_optional("netCDF4").default_fillvals[dtype.str[1:]]
        variable = file.createVariable(column.name, dtype, dimensions, fill_value=fill_value)
    variable.setncatts({name: value for name, value in attributes.items() if value})


def _write_cells(variable: Any, shape: tuple[int, ...], indices: np.ndarray, values: np.ndarray) -> None:
    """Write `values` at the ascending flat `indices`, and missing values between them."""
    start, stop = int(indices[0]), int(indices[-1]) + 1
    if stop - start > len(values):
        cells_shape = (stop - start, *values.shape[1:])
        cells = (
            np.full(cells_shape, "", object) if values.dtype == object else np.ma.masked_all(cells_shape, values.dtype)
        )
        cells[indices - start] = values
        values = cells
    for hyperslab in iter_hyperslabs(shape, start, stop):
        lengths = get_hyperslab_shape(hyperslab)
        count = math.prod(lengths)
        variable[(*hyperslab, ...)] = values[:count].reshape((*lengths, *values.shape[1:]))
        values = values[count:]
