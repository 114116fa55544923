"""Encoding features: centre before the cast to float32, flag missing values, and give categories coordinates."""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as u64

from streamsvm._utils.compiled import compile_strict

NUMBER, MISSING, CATEGORY, WARPED_NUMBER = range(4)
_MAX_ASINH_COUNT = 2
MAX_ENCODED_VALUE = 1e15
_BLOCK_ROWS = 128

COLUMN = np.dtype(
    [
        ("source", "<i8"),
        ("kind", "<i8"),
        ("centre", "<f8"),
        ("factor", "<f8"),
        ("warped", "<i8"),  # models of format 1 apply asinh this often to a number, and then subtract `origin`
        ("origin", "<f8"),
        # In the table, a category has a coordinate for each level and one for missing values. A warped number has
        # `levels` knots and then their heights, and is constant beyond them.
        ("start", "<i8"),
        ("levels", "<i8"),
    ]
)


_NO_FOLDS = np.empty(0, np.uint8)


class Encoder(NamedTuple):
    columns: np.ndarray
    table: np.ndarray

    def encode(
        self, X: np.ndarray, extra_columns: int = 0, tables: np.ndarray | None = None, folds: np.ndarray = _NO_FOLDS
    ) -> tuple[np.ndarray, int]:
        """Return encoded rows with room for more columns, and the first row of X that holds an infinity, or -1.

        Training gives `tables` in place of the encoder's own, and the index of each row's in `folds`. They differ
        only in the coordinates of categories.
        """
        out = np.empty((len(X), len(self.columns) + extra_columns), np.float32)
        tables = self.table[None] if tables is None else tables
        return out, _encode_rows(
            self.columns, tables, folds, X, np.empty(_BLOCK_ROWS), np.empty(_BLOCK_ROWS, np.uint64), out
        )

    def encode_values(self, index: int, values: np.ndarray) -> np.ndarray:
        """Encode values of the number in column `index`, in float64. Infinities stay."""
        column = self.columns[index]
        values = (values - column["centre"]) * column["factor"]
        if column["kind"] == WARPED_NUMBER:
            return np.where(np.isinf(values), values, np.interp(values, *self.get_warp(index)))
        for _ in range(column["warped"]):
            values = np.arcsinh(values)
        return values - column["origin"]

    def decode_values(self, index: int, values: np.ndarray) -> np.ndarray:
        """The inverse of `encode_values`."""
        column = self.columns[index]
        values = values.astype(np.float64) + column["origin"]
        if column["kind"] == WARPED_NUMBER:
            values = np.where(np.isinf(values), values, np.interp(values, *self.get_warp(index)[::-1]))
        for _ in range(column["warped"]):
            values = np.sinh(values)
        return values / column["factor"] + column["centre"]

    def get_warp(self, index: int) -> np.ndarray:
        return self.table[self.columns["start"][index] :][: 2 * self.columns["levels"][index]].reshape(2, -1)

    def validate_indices(self, n_inputs: int) -> None:
        source, start, levels = self.columns["source"], self.columns["start"], self.columns["levels"]
        if not len(source):
            raise ValueError("encoder_columns is empty")
        if ((source < 0) | (source >= n_inputs)).any():
            raise ValueError(f"encoder_columns has a source index out of range for n_features={n_inputs}")
        is_warped, room = self.columns["kind"] == WARPED_NUMBER, len(self.table) - start
        if not (
            (start >= 0) & (levels >= 2 * is_warped) & np.where(is_warped, levels <= room // 2, levels < room)
        ).all():
            raise ValueError(f"encoder_columns has a range outside the {len(self.table)} entries of encoder_table")
        if ((self.columns["warped"] < 0) | (self.columns["warped"] > _MAX_ASINH_COUNT)).any():
            raise ValueError(f"encoder_columns has a warped count outside 0 to {_MAX_ASINH_COUNT}")


@compile_strict
def _warp_values(knots: np.ndarray, heights: np.ndarray, values: np.ndarray, segments: np.ndarray) -> None:
    """Interpolate in place. Counting the knots below each value vectorises, unlike a binary search."""
    last = len(knots) - 1
    for i in range(len(values)):
        segments[i] = 0
    for j in range(1, last, 4):
        first, second = knots[j], knots[min(j + 1, last)]
        third, fourth = knots[min(j + 2, last)], knots[min(j + 3, last)]
        for i in range(len(values)):
            x = values[i]
            segments[i] += u64(first <= x) + u64(second <= x) + u64(third <= x) + u64(fourth <= x)
    for i in range(len(values)):
        low = min(segments[i], u64(last - 1))
        high = low + u64(1)
        fraction = min(max((values[i] - knots[low]) / (knots[high] - knots[low]), 0.0), 1.0)
        values[i] = heights[low] + fraction * (heights[high] - heights[low])


@compile_strict
def _encode_column(
    column: Any, tables: np.ndarray, folds: np.ndarray, values: np.ndarray, segments: np.ndarray
) -> None:
    centre, factor, start, levels = column.centre, column.factor, column.start, column.levels
    if column.kind == WARPED_NUMBER:
        for i in range(len(values)):
            values[i] = (values[i] - centre) * factor if values[i] == values[i] else 0.0
        _warp_values(tables[0, start : start + levels], tables[0, start + levels :], values, segments)
    elif column.kind == NUMBER:
        for i in range(len(values)):
            x = (values[i] - centre) * factor
            for _ in range(column.warped):
                size = min(abs(x), 1e150)  # asinh, several times as fast as the library's
                x = np.copysign(np.log(size + np.sqrt(size * size + 1)), x) if x == x else x
            x -= column.origin
            values[i] = min(max(x, -MAX_ENCODED_VALUE), MAX_ENCODED_VALUE) if x == x else 0.0
    elif column.kind == MISSING:
        for i in range(len(values)):
            values[i] = 0.0 if values[i] == values[i] else 1.0
    else:
        for i in range(len(values)):
            code = np.int64(values[i]) if 0 <= values[i] < levels else levels
            values[i] = tables[folds[i] if len(folds) else 0, start + code]


@compile_strict
def _encode_rows(
    columns: np.ndarray,
    tables: np.ndarray,
    folds: np.ndarray,
    X: np.ndarray,
    buffer: np.ndarray,
    segments: np.ndarray,
    out: np.ndarray,
) -> int:
    for start in range(0, len(X), len(buffer)):
        block, block_out = X[start : start + len(buffer)], out[start:]
        values, first_infinite = buffer[: len(block)], len(block)
        for k in range(len(columns)):
            source = u64(columns[k].source)
            for i in range(len(block)):
                values[i] = block[i, source]
                if abs(values[i]) == np.inf:
                    first_infinite = min(first_infinite, i)
            _encode_column(columns[k], tables, folds[start:], values, segments)
            for i in range(len(block)):
                block_out[i, k] = np.float32(values[i]) + np.float32(0.0)  # -0.0 and 0.0 must hash alike
        if first_infinite < len(block):
            return start + first_infinite
    return -1
