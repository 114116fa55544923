"""Encoding features: centre before the cast to float32, flag missing values, and give categories coordinates."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_inlined, compile_strict
from streamsvm.model.model_file import ModelFileContents

NUMBER, MISSING, CATEGORY, WARPED_NUMBER, INDICATOR, CYCLE, SPHERE = range(7)  # model files store these
MAX_ENCODED_VALUE = 1e15
_MAX_ASINH_COUNT = 2
_BLOCK_ROWS = 128
_SINE_COEFFICIENTS = tuple((-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10, -1, -1))

COLUMN = np.dtype(
    [
        ("source", "<i8"),
        ("kind", "<i8"),
        ("centre", "<f8"),
        ("factor", "<f8"),
        ("warped", "<i8"),
        ("origin", "<f8"),
        ("start", "<i8"),
        ("levels", "<i8"),
    ]
)
"""How one coordinate follows from the value x of the feature `source`. A missing category has the code `levels`.

NUMBER         (x - centre) * factor. Models of format 1 apply asinh to it `warped` times, and subtract `origin`.
WARPED_NUMBER  That number, interpolated between `levels` knots and then their values, in the table from `start`.
MISSING        Whether x is missing.
CATEGORY       The table's entry `start` + code. In training, fold k has its own entries, k * `warped` further on.
INDICATOR      `factor` if the code is `origin`, else 0.
CYCLE          cos(2π (x / factor - origin)), for the period `factor`.
SPHERE         That value for a longitude, times the cosine of the latitude in the feature `start`.
"""

_NO_FOLDS = np.empty(0, np.uint8)


def make_column(source: int, kind: int, **fields: float) -> np.ndarray:
    column = np.array((source, kind, 0, 1, 0, 0, 0, 0), COLUMN)
    for name, value in fields.items():
        column[name] = value
    return column


class Encoder(NamedTuple):
    columns: np.ndarray
    table: np.ndarray

    def encode_rows(
        self, X: np.ndarray, dtype: Any = np.float32, extra_column_count: int = 0, folds: np.ndarray = _NO_FOLDS
    ) -> np.ndarray:
        """Return the coordinates of rows without infinities, and uninitialised extra columns."""
        out = np.empty((len(X), len(self.columns) + extra_column_count), dtype)
        _encode_rows(self.columns, self.table, folds, X, np.empty((2, _BLOCK_ROWS)), np.empty(_BLOCK_ROWS, u64), out)
        return out

    def encode_values(self, index: int, values: np.ndarray) -> np.ndarray:
        """Return the coordinate `index` for these values of its feature. Infinities stay."""
        column = self.columns[[index]]
        column["source"] = 0
        encoded = Encoder(column, self.table).encode_rows(np.array(values, np.float64)[:, None], np.float64)
        return np.where(np.isinf(values), values, encoded[:, 0])

    def decode_values(self, index: int, values: np.ndarray) -> np.ndarray:
        """The inverse of `encode_values`, for a number."""
        column = self.columns[index]
        values = values.astype(np.float64) + column["origin"]
        if column["kind"] == WARPED_NUMBER:
            values = np.where(np.isinf(values), values, np.interp(values, *self.get_warp(index)[::-1]))
        for _ in range(column["warped"]):
            values = np.sinh(values)
        return values / column["factor"] + column["centre"]

    @staticmethod
    def count_entries(column: np.void) -> int:
        """Return how many table entries a column reads at prediction."""
        return {CATEGORY: column["levels"] + 1, WARPED_NUMBER: 2 * column["levels"]}.get(column["kind"], 0)

    def get_warp(self, index: int) -> np.ndarray:
        return self.table[self.columns["start"][index] :][: 2 * self.columns["levels"][index]].reshape(2, -1)

    def validate_indices(self, n_inputs: int) -> None:
        kind, start, levels = self.columns["kind"], self.columns["start"], self.columns["levels"]
        sources = np.append(self.columns["source"], start[kind == SPHERE])
        if not len(kind):
            raise ValueError("encoder_columns is empty")
        if ((kind < 0) | (kind > SPHERE)).any():
            raise ValueError(f"encoder_columns has a kind outside 0 to {SPHERE}")
        if ((sources < 0) | (sources >= n_inputs)).any():
            raise ValueError(f"encoder_columns has a source index out of range for n_features={n_inputs}")
        remaining_length = len(self.table) - start
        is_valid_warp = (kind != WARPED_NUMBER) | ((levels >= 2) & (levels <= remaining_length // 2))
        if not (
            (start >= 0) & (levels >= 0) & is_valid_warp & ((kind != CATEGORY) | (levels < remaining_length))
        ).all():
            raise ValueError(f"encoder_columns has a range outside the {len(self.table)} entries of encoder_table")
        if ((self.columns["warped"] < 0) | (self.columns["warped"] > _MAX_ASINH_COUNT)).any():
            raise ValueError(f"encoder_columns has a warped count outside 0 to {_MAX_ASINH_COUNT}")


def read_encoder(contents: ModelFileContents, name: str, feature_count: int) -> Encoder:
    encoder = Encoder(
        contents.get_array(f"{name}_columns", COLUMN, None), contents.get_array(f"{name}_table", "f8", None)
    )
    encoder.validate_indices(feature_count)
    return encoder


@compile_strict
def locate_segments(knots: np.ndarray, values: np.ndarray, segments: np.ndarray) -> None:
    """Fill the index of the knot before each value. All values take each step together, so their loads overlap."""
    for i in range(len(values)):
        segments[i] = 0
    size = len(knots) - 1
    while size > 1:
        half = u64(size // 2)
        for i in range(len(values)):
            segments[i] += half * u64(knots[segments[i] + half] <= values[i])
        size -= size // 2


@compile_inlined
def _compute_cycle(value: float, period: float, phase: float) -> float:
    """The polynomial vectorises, unlike the C library's cosine. A missing value gives 0."""
    turns = (value - period * np.floor(value / period)) / period - phase
    quarter, total = 0.25 - abs(turns - np.rint(turns)), 0.0
    for coefficient in _SINE_COEFFICIENTS:
        total = total * (quarter * quarter) + coefficient
    return total * quarter if value == value else 0.0


@compile_strict
def _encode_column(
    column: Any, table: np.ndarray, folds: np.ndarray, buffers: np.ndarray, segments: np.ndarray, count: int
) -> None:
    kind, factor, origin, start, levels = column.kind, column.factor, column.origin, column.start, column.levels
    values, latitudes, centre = buffers[0][:count], buffers[1], column.centre
    if kind == NUMBER or kind == WARPED_NUMBER:
        for i in range(count):
            values[i] = (values[i] - centre) * factor
        for _ in range(column.warped):
            for i in range(count):
                values[i] = np.arcsinh(values[i])
        for i in range(count):
            value = values[i] - origin
            values[i] = min(max(value, -MAX_ENCODED_VALUE), MAX_ENCODED_VALUE) if value == value else 0.0
        if kind == WARPED_NUMBER:
            knots, knot_values = table[start : start + levels], table[start + levels :]
            locate_segments(knots, values, segments)
            for i in range(count):
                low, high = segments[i], segments[i] + u64(1)
                fraction = min(max((values[i] - knots[low]) / (knots[high] - knots[low]), 0.0), 1.0)
                values[i] = knot_values[low] + fraction * (knot_values[high] - knot_values[low])
    elif kind == MISSING:
        for i in range(count):
            values[i] = 0.0 if values[i] == values[i] else 1.0
    elif kind == INDICATOR:
        for i in range(count):
            values[i] = factor if (values[i] if values[i] == values[i] else levels) == origin else 0.0
    elif kind == CYCLE or kind == SPHERE:
        for i in range(count):
            values[i] = _compute_cycle(values[i], factor, origin)
        for i in range(count * (kind == SPHERE)):
            values[i] *= _compute_cycle(latitudes[i], factor, 0.0)
    else:
        for i in range(count):
            code = np.int64(values[i]) if 0 <= values[i] < levels else levels
            values[i] = table[start + code + (folds[i] * column.warped if len(folds) else 0)]


@compile_strict
def _encode_rows(
    columns: np.ndarray,
    table: np.ndarray,
    folds: np.ndarray,
    X: np.ndarray,
    buffers: np.ndarray,
    segments: np.ndarray,
    out: np.ndarray,
) -> None:
    for start in range(0, len(X), _BLOCK_ROWS):
        block, block_out = X[start : start + _BLOCK_ROWS], out[start:]
        for k in range(len(columns)):
            source = u64(columns[k].source)
            for i in range(len(block)):
                buffers[0, i] = block[i, source]
            for i in range(len(block) * (columns[k].kind == SPHERE)):
                buffers[1, i] = block[i, columns[k].start]
            _encode_column(columns[k], table, folds[start:], buffers, segments, len(block))
            for i in range(len(block)):
                block_out[i, k] = out.dtype.type(buffers[0, i]) + out.dtype.type(0)  # -0.0 and 0.0 must hash alike
