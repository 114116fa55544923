"""A bounded, binned sample of the partitioned rows that keeps every row of a rare class."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.rows import (
    EXTRA_COLUMNS,
    FOLD,
    TARGET,
    WEIGHT,
    cap_point_weights,
    count_extra_columns,
    get_features,
    get_targets,
    hash_points,
)
from streamsvm._utils.sorting import allocate_column_buffers, locate_column
from streamsvm._utils.threads import MapFunction
from streamsvm.partitioning.overlap import PartitionedRows
from streamsvm.svm.task import Task

_BIN_COUNT = 128
_MAX_SAMPLE_BYTES = 40 << 20
_MAX_POINT_VALUES = 1 << 22
_BLOCK_VALUES = 1 << 19
_TRANSPOSED_ROWS = 512  # a block stays in the cache


class BinnedSample(NamedTuple):
    bins: np.ndarray  # (rows, features)
    bin_edges: np.ndarray  # (features, _BIN_COUNT): each bin's upper edge, then infinity
    bin_counts: np.ndarray
    y: np.ndarray  # (rows, columns), as the loss takes it on the link scale
    weights: np.ndarray  # capped, with a mean of 1, and corrected for the sampling
    folds: np.ndarray
    bins_by_feature: np.ndarray  # the transpose of `bins`


def build_binned_sample(
    bins: np.ndarray, edges: np.ndarray, y: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> BinnedSample:
    bin_counts, weights = 1 + np.isfinite(edges).sum(axis=1), (weights / weights.mean()).astype(np.float32)
    transposed = np.empty(bins.shape[::-1], np.uint8)
    for start in range(0, len(bins), _TRANSPOSED_ROWS):
        transposed[:, start : start + _TRANSPOSED_ROWS] = bins[start : start + _TRANSPOSED_ROWS].T
    return BinnedSample(bins, edges, bin_counts, np.asfortranarray(y), weights, folds, transposed)


class RowSampler:
    """Samples the leaves of the first partition. Rows are in random order within a leaf."""

    def __init__(self, partitioned: PartitionedRows, task: Task, partition_count: int, seed: int) -> None:
        forest, self._shard, self._task, self._seed = partitioned.layout.forest, partitioned.shard, task, seed
        second_partition = np.append(forest.roots, len(forest.nodes))[len(forest.roots) // partition_count]
        self._starts, stops = partitioned.layout.spans[forest.leaves < second_partition].T
        self._leaf_sizes = stops - self._starts
        self.row_count, self.feature_count = int(self._leaf_sizes.sum()), forest.directions.shape[1]
        self._class_counts = np.array([self.row_count])
        if class_count := 2 if task.loss.link.is_multiplicative else task.n_classes:
            targets = (self._get_classes(rows) for _, rows in self._read_prefixes(self._leaf_sizes))
            self._class_counts = np.asarray(sum(np.bincount(codes, minlength=class_count) for codes in targets))

    def _read_prefixes(self, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield groups of leaves, and a copy of the first `counts` rows of each.

        Mapping a few rows of each leaf would make whole large pages resident, and so the whole shard.
        """
        (leaves,) = counts.nonzero()
        block_numbers = counts[leaves].cumsum() * (self.feature_count + EXTRA_COLUMNS) // _BLOCK_VALUES
        for group in np.split(leaves, np.flatnonzero(np.diff(block_numbers)) + 1):
            yield group, self._shard.read_spans(self._starts[group, None] + counts[group, None] * [0, 1])

    def _get_classes(self, rows: np.ndarray) -> np.ndarray:
        """Among counts and costs, the rows above 0 are the rare class."""
        return (rows[:, TARGET] if self._task.n_classes else rows[:, TARGET] > 0).astype(np.intp)

    def iter_blocks(self, max_rows: int) -> Iterator[np.ndarray]:
        """Yield about `max_rows` rows in all, with weights that undo the sampling."""
        fractions = _allocate_fractions(self._class_counts, max_rows)
        sizes = self._leaf_sizes
        offsets = np.random.default_rng(self._seed).random(len(sizes))  # of the systematic sample in each leaf
        counts = np.minimum(sizes, (sizes * fractions.max() + offsets).astype(np.int64))
        for group, rows in self._read_prefixes(counts):
            if fractions.min() < 1:
                leaves = group.repeat(counts[group])
                positions = np.arange(1, len(rows) + 1) - (counts[group].cumsum() - counts[group]).repeat(counts[group])
                row_fractions = fractions[self._get_classes(rows)] if len(fractions) > 1 else fractions
                rows[:, WEIGHT] /= row_fractions
                rows = rows.compress(positions <= sizes[leaves] * row_fractions + offsets[leaves], axis=0)
            yield rows

    def draw_rows(self, max_rows: int) -> np.ndarray:
        """Return a sample that is small enough to hold as floats."""
        max_rows = min(
            max_rows, _MAX_POINT_VALUES // (self.feature_count + count_extra_columns(self._task.target_count))
        )
        return np.concatenate(list(self.iter_blocks(max_rows)))

    def draw_binned_sample(
        self,
        max_rows: int,
        rows_for_edges: np.ndarray,
        validation_rows: np.ndarray | None = None,
        thread_map: MapFunction = map,
    ) -> BinnedSample:
        task = self._task
        max_rows = min(max_rows, _MAX_SAMPLE_BYTES // (2 * self.feature_count + 24 * task.n_outputs + 40))
        stride = -(-len(rows_for_edges) // 32_768)
        edges = find_bin_edges(get_features(rows_for_edges[::stride], task.target_count))
        if validation_rows is not None:  # sampled rows have larger weights, and these must not stand out from them
            validation_rows = validation_rows.copy()
            validation_rows[:, WEIGHT] *= max(self.row_count / max_rows, 1)

        def split_columns(rows: np.ndarray) -> tuple[np.ndarray, ...]:
            columns = get_targets(rows, task.target_count), rows[:, WEIGHT], rows[:, FOLD]
            return assign_bins(edges, rows), *map(np.copy, columns), hash_points(rows)

        blocks = chain(self.iter_blocks(max_rows), [] if validation_rows is None else [validation_rows])
        bins, target, weights, folds, point_hashes = map(
            np.concatenate, zip(*thread_map(split_columns, blocks), strict=True)
        )
        weights = cap_point_weights(weights, point_hashes, target if task.n_classes else None)
        y = task.loss.encode_link_targets(target, task.n_classes)
        return build_binned_sample(bins, edges, y, weights, folds)


def _allocate_fractions(class_counts: np.ndarray, max_rows: int) -> np.ndarray:
    """Return each class's sampling fraction: whole classes up to a common quota, and that quota of the larger ones."""
    ordered = np.sort(class_counts)
    quotas = (max_rows - np.cumsum(ordered) + ordered) / np.arange(len(ordered), 0, -1)
    return np.minimum(quotas.max() / np.maximum(class_counts, 1), 1.0) * (class_counts > 0)


def find_bin_edges(points: np.ndarray) -> np.ndarray:
    return np.array([_find_column_edges(column) for column in points.T])


def assign_bins(edges: np.ndarray, rows: np.ndarray) -> np.ndarray:
    bins = np.empty((len(rows), len(edges)), np.uint8)
    _assign_bins(edges, rows, np.isfinite(edges).sum(axis=1), *allocate_column_buffers(), bins)
    return bins


def _find_column_edges(values: np.ndarray) -> np.ndarray:
    """Split between all distinct values where there are few, else at quantiles that are denser in the tails."""
    ordered = np.sort(values)
    steps = np.flatnonzero(ordered[1:] > ordered[:-1])
    if len(steps) >= _BIN_COUNT:
        levels = np.linspace(0, 1, _BIN_COUNT + 1)[1:-1]
        levels = 0.5 * levels + 0.25 * (1 - np.cos(np.pi * levels))
        chosen = np.unique(np.searchsorted(steps, levels * len(ordered)).clip(max=len(steps) - 1))
        # Bins that a frequent value leaves unused are spread over the distinct values.
        spare = np.linspace(0, len(steps) - 1, _BIN_COUNT - 1 - len(chosen)).astype(np.intp)
        steps = steps[np.union1d(chosen, spare)]
    edges = np.full(_BIN_COUNT, np.inf, np.float32)
    midpoints = 0.5 * ordered[steps] + 0.5 * ordered[steps + 1]
    edges[: len(steps)] = np.where(midpoints < ordered[steps + 1], midpoints, ordered[steps])
    return edges


@compile_strict
def _assign_bins(
    edges: np.ndarray,
    rows: np.ndarray,
    edge_counts: np.ndarray,
    values: np.ndarray,
    counts: np.ndarray,
    bins: np.ndarray,
) -> None:
    for start in range(0, len(rows), len(values)):
        block, block_bins = rows[start : start + len(values)], bins[start:]
        for feature in range(len(edges)):
            locate_column(edges[feature][: edge_counts[feature]], block, feature, values, counts)
            for row in range(len(block)):
                block_bins[row, feature] = counts[row]
