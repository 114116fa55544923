"""Reading a variable's values for a range of a grid's cells, which are numbered in C order."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamsvm.io.grids.variables import Variable
from streamsvm.io.table import RowReader, buffer_reads, concatenate_rows

_MIN_BLOCK_ROWS = 1 << 16

type Hyperslab = tuple[slice, ...]


def iter_hyperslabs(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Hyperslab]:
    """Cover the cells from flat index `start` to `stop` with few hyperslabs, in C order."""
    if not shape:
        yield ()
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while shape and start < stop:
        index = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(axis for axis, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[axis], shape[axis] - index[axis])
        lengths = (*[1] * axis, count, *shape[axis + 1 :])
        yield tuple(slice(first, first + length) for first, length in zip(index, lengths, strict=True))
        start += count * strides[axis]


def get_hyperslab_shape(hyperslab: Hyperslab) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in hyperslab)


def create_cell_reader(array: Any, variable: Variable, row_sizes: dict[str, int], buffer_bytes: int) -> RowReader:
    """The xarray variable `array` is broadcast over the row dimensions that it lacks. Its others become columns."""
    dimensions, shape = variable.dimensions, tuple(row_sizes.values())
    column_dimensions = [name for name in dimensions if name not in row_sizes]
    width = math.prod(variable.sizes[name] for name in column_dimensions)
    axes = [dimensions.index(name) for name in (*row_sizes, *column_dimensions) if name in dimensions]

    def read_hyperslab(hyperslab: Hyperslab) -> np.ndarray:
        slices, lengths = dict(zip(row_sizes, hyperslab, strict=True)), get_hyperslab_shape(hyperslab)
        values = array[tuple(slices.get(name, slice(None)) for name in dimensions)].values.transpose(axes)
        stored_lengths = [length if name in dimensions else 1 for name, length in zip(slices, lengths, strict=True)]
        values = np.broadcast_to(values.reshape(*stored_lengths, width), (*lengths, width))
        return values.reshape((-1, width) if column_dimensions else -1)

    def read_cells(start: int, stop: int) -> np.ndarray:
        return concatenate_rows([read_hyperslab(hyperslab) for hyperslab in iter_hyperslabs(shape, start, stop)])

    read_rows: RowReader = read_cells
    if variable.chunk_shape and len(column_dimensions) < len(dimensions):
        # Read whole chunks along the outermost dimension, as far as the buffer allows.
        axis, name = next((axis, name) for axis, name in enumerate(row_sizes) if name in dimensions)
        chunk_rows = variable.chunk_shape[dimensions.index(name)] * math.prod(shape[axis + 1 :])
        max_rows = max(1, buffer_bytes // (width * variable.column.dtype.itemsize))
        block_size = min(chunk_rows * -(-_MIN_BLOCK_ROWS // chunk_rows), max_rows)
        read_rows = buffer_reads(read_cells, range(0, math.prod(shape), block_size), math.prod(shape))
    return lambda start, stop: variable.mask_invalid(read_rows(start, stop))
