"""Buckets: the rows of each leaf of a small tree, in their order of arrival, spread over a shard."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamsvm._utils.rows import WEIGHT, RowLayout
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.execution.shards import Shard
from streamsvm.model.tree import Forest
from streamsvm.model.tree_traversal import route_rows


class BucketSegments(NamedTuple):
    """A bucket's rows, one segment per chunk. `bounds` holds (start, stop) relative to `chunk_starts`."""

    shard: Shard
    chunk_starts: np.ndarray
    bounds: np.ndarray

    @property
    def n_rows(self) -> int:
        return int(np.diff(self.bounds).sum())

    def read_rows(self, first: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the bucket's rows from `first` to `stop`."""
        lengths = np.diff(self.bounds)
        preceding_rows = np.cumsum(lengths)[:, None] - lengths
        clipped_bounds = np.clip([first, self.n_rows if stop is None else stop] - preceding_rows, 0, lengths)
        spans = self.chunk_starts[:, None] + self.bounds[:, :1] + clipped_bounds
        return self.shard.read_spans(spans[spans[:, 1] > spans[:, 0]])

    def iter_blocks(self, block_rows: int) -> Iterator[tuple[int, np.ndarray]]:
        for first in range(0, self.n_rows, block_rows):
            raise_if_cancelled()
            yield first, self.read_rows(first, first + block_rows)

    def sample_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Up to `count` rows, in random order."""
        sample_indices = np.unique(rng.integers(self.n_rows, size=count))
        parts = [
            rows[sample_indices[slice(*np.searchsorted(sample_indices, [first, first + len(rows)]))] - first]
            for first, rows in self.iter_blocks(count)
        ]
        return rng.permutation(np.concatenate(parts))


def write_sorted_rows(tree: Forest, root: int, rows: np.ndarray, shard: Shard, start: int) -> np.ndarray:
    """Write rows sorted by their leaf under this root, and count each leaf's."""
    n_leaves, leaves = len(tree.leaves), np.empty(len(rows), np.int64)
    route_rows(tree.nodes, tree.directions, root, rows, leaves)
    shard.write_rows(start, rows.take(np.argsort(leaves.astype(np.min_scalar_type(n_leaves)), kind="stable"), axis=0))
    return np.bincount(leaves, minlength=n_leaves).astype(np.int32)


def build_bucket_segments(shard: Shard, chunks: list[tuple[int, np.ndarray]]) -> list[BucketSegments]:
    """Each leaf's rows, given where each sorted chunk starts and its counts."""
    chunk_starts, bounds = (
        np.array([base for base, _ in chunks]),
        np.zeros((len(chunks), len(chunks[0][1]) + 1), np.int32),
    )
    for row, (_, counts) in zip(bounds, chunks, strict=True):
        np.cumsum(counts, out=row[1:])
    return [BucketSegments(shard, chunk_starts, bounds[:, leaf : leaf + 2]) for leaf in range(bounds.shape[1] - 1)]


def find_dominant_row(rows: np.ndarray, feature_count: int) -> np.ndarray | None:
    """A row whose features more than half of the rows share, if there is one."""
    middle_index, features = len(rows) // 2, rows[:, :feature_count]
    is_match = (features == np.partition(features, middle_index, axis=0)[middle_index]).all(axis=1)
    return rows[np.argmax(is_match)].copy() if np.count_nonzero(is_match) > middle_index else None


def merge_dominant_rows(
    segments: BucketSegments,
    point: np.ndarray,
    max_targets: int,
    block_rows: int,
    shard: Shard,
    layout: RowLayout,
    offset_fraction: float,
) -> BucketSegments:
    """Copy a bucket to `shard`, with the rows at `point` merged into at most `max_targets` weighted rows.

    Rows are merged by their target less `offset_fraction` of their first offset.
    """
    first_target = layout.feature_count
    targets, weights, written = np.empty((0, len(point[first_target:WEIGHT]))), np.empty(0), 0
    key_factors = np.eye(1, targets.shape[1])[0]
    key_factors[layout.target_count :][:1] = -offset_fraction
    for _, rows in segments.iter_blocks(block_rows):
        is_match = (rows[:, :first_target] == point[:first_target]).all(axis=1)
        shard.write_rows(written, rows[~is_match])
        written += len(rows) - int(is_match.sum())
        targets, weights = (
            np.vstack([targets, rows[is_match, first_target:WEIGHT]]),
            np.append(weights, rows[is_match, WEIGHT]),
        )
        targets, weights = _merge_targets(targets, weights, 8 * max_targets, key_factors)  # finer, as errors add up
    targets, weights = _merge_targets(targets, weights, max_targets, key_factors)
    rows = np.tile(point, (len(targets), 1))
    rows[:, first_target:WEIGHT], rows[:, WEIGHT] = targets, weights
    shard.write_rows(written, rows)
    return BucketSegments(shard, np.zeros(1, np.int64), np.array([[0, written + len(rows)]]))


def _merge_targets(
    targets: np.ndarray, weights: np.ndarray, max_targets: int, key_factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Average rows of equal keys. If more than `max_targets` remain, average them in quantile bins of equal weight."""
    targets, weights = _average_groups(targets, weights, np.unique(targets @ key_factors, return_inverse=True)[1])
    if len(targets) <= max_targets:
        return targets, weights
    midpoints = (np.cumsum(weights) - weights / 2) / weights.sum()
    _, groups = np.unique((midpoints * max_targets).astype(np.int64).clip(max=max_targets - 1), return_inverse=True)
    return _average_groups(targets, weights, groups)


def _average_groups(targets: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.abs(weights) + 1e-300
    means = [np.bincount(groups, sizes * column) / np.bincount(groups, sizes) for column in targets.T]
    return np.column_stack(means), np.bincount(groups, weights)
