"""Variables on named dimensions as a table with one row for each cell, in C order."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from streamsvm.io.categories import normalize_category
from streamsvm.io.grids.hyperslabs import create_cell_reader
from streamsvm.io.grids.times import decode_durations, decode_times
from streamsvm.io.grids.variables import Contents, describe_variable
from streamsvm.io.locations import Location
from streamsvm.io.options import ReadOptions
from streamsvm.io.table import (
    Column,
    MatrixColumns,
    RandomAccessTable,
    RowReader,
    check_column_count,
    format_names,
    get_column_names,
)
from streamsvm.io.values import convert_to_array

_BUFFER_BYTES = 64 << 20  # for the decompressed chunks of all variables together


class GridTable(RandomAccessTable):
    is_target_optional = True
    row_sizes: dict[str, int]  # the dimensions of the rows, outermost first

    def __init__(
        self,
        name: str,
        location: Location | None,
        open_contents: Callable[[], AbstractContextManager[Contents]],
        group: str,
        matrix_name: str | None,
        options: ReadOptions,
    ) -> None:
        self.name, self.location, self.open_contents = name, location, open_contents
        self._group, self._matrix_name = group, matrix_name
        with open_contents() as (variables, coordinate_names):
            self.variables = {key: describe_variable(key, variable) for key, variable in variables.items()}
        self._sizes = {key: size for variable in self.variables.values() for key, size in variable.sizes.items()}
        self.auxiliary_coordinates = [key for key in self.variables if key in coordinate_names - self._sizes.keys()]
        self.grid_mappings = [key for key, item in self.variables.items() if "grid_mapping_name" in item.attributes]
        self._metadata = {
            *self._find_references(self.variables, "bounds", "climatology", "grid_mapping"),
            *self.grid_mappings,
        }
        non_data = {*self._metadata, *self._sizes, *self.auxiliary_coordinates}
        self._data_names = [key for key in self.variables if key not in non_data]
        self._build_columns(options)

    @property
    def coordinate_names(self) -> list[str]:
        """The coordinates of the rows, followed by their bounds and the map projection."""
        names = [name for name in (*self.row_sizes, *self.auxiliary_coordinates) if name in self.variables]
        names = [name for name in names if not self._get_column_dimensions(name)]
        return list(dict.fromkeys(names + self._find_references(names, "bounds", "climatology") + self.grid_mappings))

    @property
    def default_target(self) -> str | None:
        return "y" if "y" in self._data_names else None

    @property
    def stored_options(self) -> dict[str, Any]:
        column_dimensions = tuple(name for name in self._sizes if name not in self.row_sizes)
        return {"row_dimensions": tuple(self.row_sizes), "column_dimensions": column_dimensions}

    def apply_options(self, options: ReadOptions) -> GridTable:
        table = copy.copy(self)
        vars(table).pop("column_by_name", None)
        table._build_columns(options)
        return table

    def read_as_feature(self, column: Column) -> Column:
        """A feature in hours becomes seconds. A target or a weight in hours stays in hours."""
        return decode_durations(column) if self._decodes_times else column

    def get_column(self, name: str) -> Column | None:
        return super().get_column(name) or super().get_column(name.lstrip("/").removeprefix(f"{self._group[1:]}/"))

    @contextmanager
    def open_reader(self, fields: Collection[Any]) -> Iterator[RowReader]:
        with self.open_contents() as (arrays, _):
            readers = {}
            for name in fields:
                if name not in arrays or dict(arrays[name].sizes) != (variable := self.variables[name]).sizes:
                    raise ValueError(f"{self.name} has changed since it was opened: variable {name!r} differs")
                readers[name] = create_cell_reader(arrays[name], variable, self.row_sizes, _BUFFER_BYTES // len(fields))
            yield lambda start, stop: {name: read_rows(start, stop) for name, read_rows in readers.items()}

    def _find_references(self, names: Collection[str], *attributes: str) -> list[str]:
        values = (str(self.variables[name].attributes.get(key, "")) for name in names for key in attributes)
        return [name for value in values for name in value.split() if name in self.variables]

    def _get_column_dimensions(self, name: str) -> list[str]:
        return [dimension for dimension in self.variables[name].dimensions if dimension not in self.row_sizes]

    def _has_row_dimension(self, name: str) -> bool:
        return not self.row_sizes.keys().isdisjoint(self.variables[name].dimensions)

    def _build_columns(self, options: ReadOptions) -> None:
        data, self._decodes_times = self._data_names, options.decodes_times
        # A target that is a coordinate, or absent, does not define the rows.
        target = options.target or (None if "y" in (options.feature_names or ()) else self.default_target)
        target = target and target.lstrip("/").removeprefix(f"{self._group[1:]}/")
        target = next((name for name in [target, *data] if name in data and name.lower() == str(target).lower()), None)
        features = [name for name in data if name != target]
        matrix = self._find_matrix(features, target, options)
        self.row_sizes = {
            name: self._sizes[name] for name in self._find_row_dimensions(features, target, matrix, options)
        }
        self.n_rows, self.has_names = math.prod(self.row_sizes.values()), True
        names = dict.fromkeys([*self.row_sizes, *data, *self.auxiliary_coordinates])
        columns = {
            name: self._expand_variable(name, name == matrix)
            for name in names
            if name in self.variables and name not in self._metadata
        }
        if matrix:
            selected = [matrix]
        elif len(self.row_sizes) == 1 and data:  # a table, whose coordinate is its index
            selected = [name for name in columns if name not in self.row_sizes and self._has_row_dimension(name)]
        else:
            selected = [
                name for name in columns if self._has_row_dimension(name) or not self.variables[name].dimensions
            ]
        self.columns = tuple(column for name in selected for column in columns[name])
        self.extra_columns = tuple(column for name in columns if name not in selected for column in columns[name])
        self.matrices = {name: group for name, group in columns.items() if matrix and len(group) > 1}
        if matrix:
            self.has_names = any(name in self.variables for name in self._get_column_dimensions(matrix))
            if self.columns and not (self.columns[0].decode or self.columns[0].error):
                self.columns = MatrixColumns(self.columns[0], len(self.columns), get_column_names(self.columns))

    def _find_matrix(self, features: list[str], target: str | None, options: ReadOptions) -> str | None:
        """Return the variable whose columns are the only features, if the data is a table and not a grid."""
        matrices = [name for name in features if len(self.variables[name].dimensions) == 2]
        if self._matrix_name:
            if self._matrix_name not in matrices:
                raise ValueError(
                    f"{self.name}: X={self._matrix_name!r} is not among the matrices {format_names(matrices)}"
                )
            return self._matrix_name
        if set(matrices) & set(options.feature_names or ()):
            return None
        if target and len(dimensions := self.variables[target].dimensions) > 1:  # a grid, or a multi-output target
            shared = set(dimensions) & set(self.variables["X"].dimensions) if "X" in matrices else None
            return "X" if len(dimensions) == 2 and shared == {dimensions[0]} else None
        if "X" in matrices:
            return "X"
        expects_table = target or options.column_count or options.column_dimensions
        is_expanded = any(name.startswith(f"{matrix}_") for matrix in matrices for name in options.feature_names or ())
        is_only_feature = len(features) == 1 or options.column_count
        return matrices[0] if len(matrices) == 1 and expects_table and is_only_feature and not is_expanded else None

    def _find_row_dimensions(
        self, features: list[str], target: str | None, matrix: str | None, options: ReadOptions
    ) -> Collection[str]:
        """Return the target's dimensions. Without a target, return those of the features in the order of training."""
        if target:
            return self.variables[target].dimensions[: 1 if matrix else None]
        expected = options.feature_names or ()
        used = [name for name in self.variables if any(f"{feature}_".startswith(f"{name}_") for feature in expected)]
        used = (
            [matrix]
            if matrix
            else used or ([] if features else [name for name in self.variables if name not in self._metadata])
        )
        ranked = sorted((self.variables[name].dimensions for name in used or features), key=len, reverse=True)
        names = dict.fromkeys(itertools.chain.from_iterable(ranked if used else ranked[:1]))
        dimensions = [name for name in names if name not in (options.column_dimensions or ())]
        rank = {name: index for index, name in enumerate(options.row_dimensions or ())}
        return dimensions[:1] if matrix else sorted(dimensions, key=lambda name: rank.get(name, -1))

    def _expand_variable(self, name: str, is_matrix: bool) -> tuple[Column, ...]:
        """Return one column, or one for each index of the variable's dimensions that the rows lack."""
        variable, column_dimensions = self.variables[name], self._get_column_dimensions(name)
        column = decode_times(variable.column, variable.attributes) if self._decodes_times else variable.column
        is_repeated = len(variable.sizes) < len(variable.dimensions)
        if not column_dimensions and not is_repeated:
            return (column,)
        pairs = itertools.product(column_dimensions, self.row_sizes.keys() - variable.sizes.keys())
        if is_repeated or not self._has_row_dimension(name) or any(itertools.starmap(self._is_same_axis, pairs)):
            error = f"has the dimensions {variable.dimensions}, but the rows have {tuple(self.row_sizes)}: exclude it"
            return (column._replace(error=error),)
        check_column_count(math.prod(self._sizes[dimension] for dimension in column_dimensions))
        prefix = f"{name}_" if not is_matrix else "" if column_dimensions[0] in self.variables else "x"
        labels = itertools.product(*map(self._read_labels, column_dimensions))
        return tuple(column._replace(name=prefix + "_".join(label), position=i) for i, label in enumerate(labels))

    def _is_same_axis(self, dimension: str, other: str) -> bool:
        """Whether two dimensions are staggered or coarser versions of each other, such as lon_u and lon."""
        units = [self.variables[name].column.units for name in (dimension, other) if name in self.variables]
        has_same_units = len(units) == 2 and units[0] == units[1] != ""
        return has_same_units or dimension.split("_")[0].rstrip("0123456789") == other.split("_")[0].rstrip(
            "0123456789"
        )

    def _read_labels(self, dimension: str) -> list[str]:
        if dimension not in self.variables or self.variables[dimension].dimensions != (dimension,):
            return [str(index) for index in range(self._sizes[dimension])]
        with self.open_contents() as (arrays, _):
            values = self.variables[dimension].column.extract_values({dimension: arrays[dimension].values})
        return [normalize_category(label) for label in convert_to_array(values).tolist()]
