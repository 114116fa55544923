"""The user's own regions: boxes that may overlap. Each is the root of a partition of its own."""

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.model.tree_traversal import fill_point_box_weights


def make_empty_boxes(n_features: int) -> np.ndarray:
    return np.empty((0, n_features, 3))


def make_boxes(bounds: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Boxes from (boxes, features, 2) bounds. The outermost faces move to infinity, as nothing lies beyond them."""
    low, high = bounds[..., 0], bounds[..., 1]
    low, high = np.where(low == low.min(axis=0), -np.inf, low), np.where(high == high.max(axis=0), np.inf, high)
    return np.ascontiguousarray(np.stack([low, high, np.broadcast_to(1 / spreads, low.shape)], axis=-1))


@compile_strict
def _fill_box_weights(boxes: np.ndarray, rows: np.ndarray, smooth: bool, out: np.ndarray) -> None:
    for i in range(len(rows)):
        fill_point_box_weights(boxes, rows[i], smooth, out[i])


def compute_box_weights(boxes: np.ndarray, rows: np.ndarray, smooth: bool) -> np.ndarray:
    """Unnormalised weights, as (rows, boxes)."""
    out = np.empty((len(rows), len(boxes)))
    _fill_box_weights(boxes, rows, smooth, out)
    return out


def select_root_rows(boxes: np.ndarray, rows: np.ndarray, n_roots: int) -> list[np.ndarray | slice]:
    """Which rows each root holds."""
    if not len(boxes):
        return [slice(None)] * n_roots
    inside = np.concatenate(
        [compute_box_weights(boxes, part, smooth=False) > 0 for part in np.array_split(rows, len(boxes))]
    )
    return [inside[:, root % len(boxes)] for root in range(n_roots)]
