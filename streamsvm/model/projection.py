"""Projecting wide sparse rows to the few dense coordinates that the rest of a model takes as its features."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.model.schema import MAX_SPARSE_COLUMNS, Schema, deserialize_schema


class Projection(NamedTuple):
    """A row's coordinates are `row[columns] @ weights + offsets`, and then `row[copied_columns]`."""

    columns: np.ndarray  # sorted
    weights: np.ndarray  # float32, with a row for each of `columns`
    offsets: np.ndarray
    column_factors: np.ndarray  # each of `columns` is multiplied by its factor first, so that float32 cannot overflow
    column_spreads: np.ndarray  # in training, after that multiplication
    copied_columns: np.ndarray

    @property
    def width(self) -> int:
        return len(self.offsets) + len(self.copied_columns)

    def project_rows(self, X: Any) -> np.ndarray:
        """Project a CSR array with sorted, distinct indices and finite float64 values."""
        out = np.empty((X.shape[0], self.width))
        _multiply_rows(X.indptr, X.indices, X.data, self.columns, self.column_factors, self.weights, self.offsets, out)
        _copy_columns(X.indptr, X.indices, X.data, self.copied_columns, out)
        return out

    def distribute_importances(self, importances: np.ndarray, input_count: int) -> np.ndarray:
        """Divide each coordinate's importance among the input columns, in proportion to the spreads of their terms."""
        out = np.zeros(input_count)
        out[self.copied_columns] = importances[len(self.offsets) :]
        for weights, importance in zip(self.weights.T, importances, strict=False):
            shares = np.abs(weights) * self.column_spreads
            out[self.columns] += importance * shares / (shares.sum() or 1.0)
        return out

    def name_arrays(self) -> dict[str, np.ndarray]:
        return {f"projection_{name}": array for name, array in self._asdict().items()}


def attach_projection(schema: Schema, description: dict[str, Any], get_array: Callable[..., np.ndarray]) -> Schema:
    """Add a model file's projection, if any, to its `schema`. `get_array` takes a name, a dtype and a shape."""
    if "projected_from" not in description:
        return schema
    input_schema = deserialize_schema(description["projected_from"])
    if (input_count := input_schema.n_features) > MAX_SPARSE_COLUMNS:
        raise ValueError(f"projected_from has n_features={input_count:,}, and the limit is {MAX_SPARSE_COLUMNS:,}")
    columns, offsets = get_array("projection_columns", "i8", None), get_array("projection_offsets", "f8", None)
    projection = Projection(
        columns,
        get_array("projection_weights", "f4", len(columns), len(offsets)),
        offsets,
        get_array("projection_column_factors", "f8", len(columns)),
        get_array("projection_column_spreads", "f4", len(columns)),
        get_array("projection_copied_columns", "i8", schema.n_features - len(offsets)),
    )
    if any(((indices < 0) | (indices >= input_count)).any() for indices in (columns, projection.copied_columns)):
        raise ValueError(f"The projection has a column index out of range for n_features={input_count}")
    return replace(schema, projection=projection, projected_from=input_schema)


@compile_strict
def _find_index(indices: np.ndarray, start: int, stop: int, value: int) -> int:
    """Return the position of `value` in the sorted `indices[start:stop]`, or -1."""
    low, count = start, stop - start
    while count > 1:
        half = count // 2
        low += half * (indices[low + half] <= value)
        count -= half
    return low if count == 1 and indices[low] == value else -1


@compile_strict
def _multiply_rows(
    row_offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    factors: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Unlike SciPy's product, this takes no time for each column, which would dominate for a single row."""
    for row in range(len(out)):
        for k in range(len(offsets)):
            out[row, k] = offsets[k]
        for cell in range(row_offsets[row], row_offsets[row + 1]):
            index = _find_index(columns, 0, len(columns), indices[cell])
            if index >= 0:
                value = min(max(values[cell] * factors[index], -1e100), 1e100)
                for k in range(len(offsets)):
                    out[row, k] += value * weights[index, k]


@compile_strict
def _copy_columns(
    row_offsets: np.ndarray, indices: np.ndarray, values: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    start = out.shape[1] - len(columns)
    for row in range(len(out)):
        for k in range(len(columns)):
            cell = _find_index(indices, row_offsets[row], row_offsets[row + 1], columns[k])
            out[row, start + k] = values[cell] if cell >= 0 else 0.0
