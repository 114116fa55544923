"""Growing one partition: split each cell until it holds few enough rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.model.tree import LEAF, NO_OVERLAP_SCALE, NODE, OBLIQUE, Forest, build_forest
from streamsvm.model.tree_traversal import compute_margin
from streamsvm.partitioning.axis_splits import SPLIT_SAMPLE_ROWS, AxisSplitter, compute_threshold, find_nearest_change

_VORONOI_SAMPLE_ROWS = 1024
_FULL_SCAN_FACTOR = 8  # a cell of more than this many times max_rows is scanned along every feature
_MIN_RELEVANCE = 1e-3  # steepness times spread, relative to the largest
_MIN_LEAF_FRACTION = 0.25  # the smallest child of a split, as a fraction of max_rows


@dataclass(frozen=True)
class SplitConfig:
    """Parameters of the split search."""

    voronoi: bool
    is_classification: bool
    steepness: np.ndarray  # of each feature: the metric in which cells should be compact
    randomized: bool = False
    is_relevant: np.ndarray | None = None  # of each feature; small cells skip the others, unless an ancestor gained

    @property
    def feature_count(self) -> int:
        return len(self.steepness)

    def mark_relevant_features(self, rows: np.ndarray) -> SplitConfig:
        relevance = self.steepness * rows[:SPLIT_SAMPLE_ROWS, : self.feature_count].std(axis=0, dtype=np.float64)
        return replace(self, is_relevant=(relevance == 0) | (relevance >= _MIN_RELEVANCE * relevance.max()))


class GrownTree(NamedTuple):
    tree: Forest
    order: np.ndarray  # the rows, leaf by leaf
    counts: np.ndarray  # of each leaf
    feature_scores_by_leaf: list[np.ndarray]  # of each leaf, for growing it further


class _Split(NamedTuple):
    feature: int
    threshold: float
    steepness: float
    direction: np.ndarray | None = None


def grow_tree(
    rows: np.ndarray,
    max_rows: int,
    split_config: SplitConfig,
    rng: np.random.Generator,
    feature_scores: np.ndarray | None = None,
) -> GrownTree:
    """Partition rows that come in random order. Only a leaf that is a single point exceeds `max_rows`.

    A feature's entry in `feature_scores`, times its variance in a cell, estimates the gain of splitting on it.
    Scores are inherited from the parent cell, and select the feature where no gain is significant.
    """
    n_features = split_config.feature_count
    order, index_buffer = np.arange(len(rows)), np.empty(len(rows), np.int64)
    no_direction = np.zeros((1, n_features), np.float32)
    nodes: list[bytes] = []
    directions, counts, feature_scores_by_leaf = [], [], []
    all_features = np.ones(n_features, bool)
    is_relevant = all_features if split_config.is_relevant is None else split_config.is_relevant
    pending = [(0, len(rows), np.zeros(n_features) if feature_scores is None else feature_scores, is_relevant)]
    splitter = AxisSplitter(
        rows, split_config.steepness, split_config.is_classification, rng if split_config.randomized else None
    )
    while pending:
        raise_if_cancelled()
        start, stop, feature_scores, is_relevant = pending.pop()
        split = None
        if stop - start > max_rows:
            indices = order[start : min(stop, start + SPLIT_SAMPLE_ROWS)]
            if split_config.voronoi:
                split = _find_voronoi_split(rows[indices[:_VORONOI_SAMPLE_ROWS]], split_config, rng)
            if split is None:
                min_fraction = max(_MIN_LEAF_FRACTION * max_rows / (stop - start), 1 / 32)
                min_side_rows = max(1, int(min_fraction * len(indices)))
                scans_all = not nodes or stop - start > _FULL_SCAN_FACTOR * max_rows
                is_scanned = all_features if scans_all else is_relevant
                features = is_scanned.nonzero()[0]
                feature_scores, is_relevant = feature_scores * is_scanned, is_relevant.copy()
                if found := splitter.find_split(indices, features, min_side_rows, feature_scores, is_relevant):
                    steepness = NO_OVERLAP_SCALE if found.is_discontinuity else split_config.steepness[found.feature]
                    split = _Split(found.feature, found.threshold, steepness)
            split = split or _find_fallback_split(rows, order[start:stop], split_config)
        direction = no_direction if split is None or split.direction is None else split.direction
        node = np.array([(*(split[:3] if split else (LEAF, 0, 0)), 0, 0)], NODE)
        nodes.append(node.tobytes())
        directions.append(direction if split_config.voronoi else direction[:0])
        if split is None:
            counts.append(stop - start)
            feature_scores_by_leaf.append(feature_scores)
            continue
        middle = start + _partition_indices(node, direction, rows, order[start:stop], index_buffer)
        pending += [(middle, stop, feature_scores, is_relevant), (start, middle, feature_scores, is_relevant)]
    tree = build_forest(np.frombuffer(b"".join(nodes), NODE), np.concatenate(directions))
    return GrownTree(tree, order, np.array(counts), feature_scores_by_leaf)


@compile_strict
def _partition_indices(
    node: np.ndarray, direction: np.ndarray, rows: np.ndarray, order: np.ndarray, index_buffer: np.ndarray
) -> int:
    """Move the rows at or below the threshold to the front, keeping each side in order."""
    # The sides come first, so that no cache miss waits for the previous row's position.
    if node[0].feature == OBLIQUE:
        for index in range(len(order)):
            index_buffer[index] = compute_margin(node, direction, np.int64(0), rows[order[index]]) > 0
    else:
        feature, threshold = np.uint64(node[0].feature), node[0].threshold
        for index in range(len(order)):
            index_buffer[index] = rows[np.uint64(order[index]), feature] > threshold
    n_below = n_above = 0
    for index in range(len(order)):
        i, above = order[index], index_buffer[index]
        order[np.uint64(n_below)] = index_buffer[np.uint64(n_above)] = i
        n_below, n_above = n_below + 1 - above, n_above + above
    for index in range(n_above):
        order[n_below + index] = index_buffer[index]
    return n_below


def _find_fallback_split(rows: np.ndarray, order: np.ndarray, split_config: SplitConfig) -> _Split | None:
    """Split a cell whose sampled rows have equal features. Return None if all its rows do."""
    for feature in range(len(split_config.steepness)):
        values = rows[order, feature]
        if values.min() < values.max():
            values.sort()
            return _Split(
                feature, compute_threshold(values, find_nearest_change(values, 0.5)), split_config.steepness[feature]
            )
    return None


def _find_voronoi_split(rows: np.ndarray, split_config: SplitConfig, rng: np.random.Generator) -> _Split | None:
    """Return the boundary between two 2-means clusters, or None if one holds under 5% of the rows."""
    features = rows[:, : split_config.feature_count].astype(np.float64)
    points = (features - features[0]) * split_config.steepness
    centroids = points[rng.choice(len(points), 2, replace=False)]
    for _ in range(4):
        is_second_cluster = points @ (centroids[1] - centroids[0]) > 0.5 * (
            centroids[1] @ centroids[1] - centroids[0] @ centroids[0]
        )
        if not 0 < is_second_cluster.sum() < len(points):
            return None
        sides = np.array([~is_second_cluster, is_second_cluster], np.float64)
        centroids = sides @ points / sides.sum(axis=1, keepdims=True)
    normal = centroids[1] - centroids[0]
    direction = (normal / np.linalg.norm(normal) * split_config.steepness).astype(np.float32)
    threshold = np.float32(direction @ (features[0] + centroids.mean(axis=0) / split_config.steepness))
    margins, rounding = features @ direction - threshold, 1e-9 * (np.abs(features) @ np.abs(direction))
    if min(np.mean(margins > rounding), np.mean(margins < -rounding)) < 0.05:
        return None
    return _Split(OBLIQUE, float(threshold), 1.0, direction[None])
