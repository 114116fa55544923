"""Negative event weights, which would make a region's problem non-convex."""

import numpy as np

from streamsvm._utils.compiled import compile_vectorized
from streamsvm._utils.rows import WEIGHT, RowLayout


def cancel_negative_weights(rows: np.ndarray, coordinates: np.ndarray, layout: RowLayout) -> np.ndarray:
    """Subtract each negative weight from the nearest rows of its class, and return the rows that keep a weight.

    A class whose net weight here is negative ends at 0. If every class does, the absolute weights are used.
    """
    weights, labels = rows[:, WEIGHT].astype(np.float64), layout.get_targets(rows)[:, 0].copy()
    _subtract_from_neighbors(coordinates.T.copy(), labels, weights, np.empty(len(rows), np.float32))
    weights = weights if (weights > 0).any() else np.abs(rows[:, WEIGHT])
    kept = rows[is_kept := weights > 1e-6 * weights.max()]
    kept[:, WEIGHT] = weights[is_kept]
    return kept


@compile_vectorized
def _subtract_from_neighbors(
    columns: np.ndarray, labels: np.ndarray, weights: np.ndarray, distances: np.ndarray
) -> None:
    for row in range(len(weights)):
        if weights[row] >= 0:
            continue
        for other in range(len(weights)):
            distances[other] = 0.0
        for column in columns:
            for other in range(len(weights)):
                distances[other] += (column[other] - column[row]) ** 2
        while weights[row] < 0:
            nearest, smallest = -1, np.float32(1e38)
            for other in range(len(weights)):
                if distances[other] < smallest and weights[other] > 0 and labels[other] == labels[row]:
                    nearest, smallest = other, distances[other]
            if nearest < 0:
                break
            amount = min(weights[nearest], -weights[row])
            weights[nearest], weights[row] = weights[nearest] - amount, weights[row] + amount
