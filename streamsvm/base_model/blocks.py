"""Blocks of rows that resemble each other. A held-out block stands in for rows that are far from the training rows."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import hash_rows
from streamsvm.config import BaseModelConfig
from streamsvm.model.encoder import NUMBER, Encoder
from streamsvm.model.schema import TIMESTAMP, Schema

ORDER_NAMES = ("time", "file order", "clusters of near-duplicates")  # in order of preference
FAR_MEMBER_COUNT = 2
_MIN_STANDARD_ERRORS = 5.0


class BlockKeys(NamedTuple):
    """Sort keys for each of `ORDER_NAMES`."""

    time_column: int  # -1 without one
    cell_factors: np.ndarray  # of each encoded column: the cells of a grid for each unit

    def compute_keys(self, points: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        times = points[:, self.time_column] * (self.time_column >= 0)
        cells = np.floor(points * self.cell_factors + np.float32(0.5)) + np.float32(0)
        return np.array([times, row_indices, hash_rows(cells, cells.shape[1]) >> 40], np.float32)


class Blocks(NamedTuple):
    """Far member 0 holds out the rows whose key is above `high`, and member 1 those below `low`."""

    keys: BlockKeys
    order: int
    low: float
    high: float

    def is_held_out(self, keys: np.ndarray, member: int) -> np.ndarray:
        return keys[self.order] < self.low if member else keys[self.order] > self.high


def fit_block_keys(schema: Schema, encoder: Encoder, points: np.ndarray, config: BaseModelConfig) -> BlockKeys:
    timestamps = [feature for feature, kind in (schema.temporal_kinds or {}).items() if kind == TIMESTAMP]
    (time_columns,) = np.nonzero(np.isin(encoder.columns["source"], timestamps) & (encoder.columns["kind"] == NUMBER))
    spreads = points.std(axis=0, dtype=np.float64)
    is_used = (spreads > 0) & (encoder.columns["warped"] == 0)  # an effect differs between folds
    factors = config.cluster_resolution * is_used / np.where(is_used, spreads, 1)
    return BlockKeys(int(time_columns[0]) if len(time_columns) else -1, factors.astype(np.float32))


def compute_autocorrelation(keys: np.ndarray, residuals: np.ndarray) -> float:
    """Return the correlation of adjacent rows in the order of `keys`. The rows are in random order."""
    ordered = residuals[:, np.argsort(keys)]
    return float(np.vdot(ordered[:, 1:], ordered[:, :-1]) / (np.vdot(ordered, ordered) or 1.0))


def bound_residuals(residuals: np.ndarray) -> np.ndarray:
    """Clip each row of `residuals`, so that a few outliers decide no correlation, and centre it."""
    clipped = residuals.clip(*np.quantile(residuals, [0.01, 0.99], axis=1, keepdims=True))
    return clipped - clipped.mean(axis=1, keepdims=True)


def detect_blocks(
    block_keys: BlockKeys, keys: np.ndarray, y: np.ndarray, residuals: np.ndarray, config: BaseModelConfig
) -> Blocks | None:
    """Return blocks along the first order in which held-out residuals are correlated. The rows are in stored order."""
    shuffled = np.random.default_rng(0).permutation(len(y))  # so that equal keys do not leave the rows in file order
    keys, y, residuals = keys[:, shuffled], y[shuffled], bound_residuals(residuals[:, shuffled])
    threshold = max(config.min_autocorrelation, _MIN_STANDARD_ERRORS / len(y) ** 0.5)
    for order, order_keys in enumerate(keys):
        low, high = np.quantile(order_keys, [1 / config.block_count, 1 - 1 / config.block_count], method="lower")
        if (
            order_keys.min() < low
            and high < order_keys.max()
            and compute_autocorrelation(order_keys, residuals) > threshold
        ):
            changes = np.diff(y[np.argsort(order_keys, kind="stable")])
            # In a file that is sorted by its target, a block would hold out whole classes.
            if min(np.count_nonzero(changes > 0), np.count_nonzero(changes < 0)) > len(residuals) + config.block_count:
                return Blocks(block_keys, order, float(low), float(high))
    return None
