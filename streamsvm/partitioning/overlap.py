"""Overlap: a region also trains on the rows nearest to its cell. Its weight extends to the farthest of them."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.execution.shards import Shard
from streamsvm.model.tree import Cell, Forest, find_root, get_cell, prune_forest
from streamsvm.model.tree_traversal import (
    UNREACHABLE_DISTANCE,
    compute_cell_distances,
    compute_distance_bounds,
    find_nearby_leaves,
)

_CENTROID_ROWS = 128
_NEIGHBOR_LEAF_COUNT = 16  # leaves searched for each unit of overlap; more changed no error measurably


class Layout(NamedTuple):
    """A forest, and where its leaves' rows lie in the shard."""

    forest: Forest
    spans: np.ndarray  # (leaves, 2): start and stop
    centroids: np.ndarray  # (leaves, features)

    @property
    def row_count(self) -> int:
        return int(np.diff(self.spans).sum())

    def prune_to_size(self, max_rows: int) -> Layout:
        forest, first_leaves = prune_forest(self.forest, self.spans, max_rows)
        spans = np.column_stack(
            [self.spans[first_leaves, 0], self.spans[np.append(first_leaves[1:], len(self.spans)) - 1, 1]]
        )
        sums = np.add.reduceat(self.centroids * np.diff(self.spans), first_leaves)
        return Layout(forest, spans, (sums / np.diff(spans)).astype(np.float32))


def compute_centroids(rows: np.ndarray, spans: np.ndarray, feature_count: int) -> np.ndarray:
    """Return the mean of each span's first rows, which are a random sample."""
    counts = np.diff(spans).clip(max=_CENTROID_ROWS).ravel()
    sums = [
        np.ones(count, np.float32) @ rows[start : start + count]
        for start, count in zip(spans[:, 0], counts, strict=True)
    ]
    return np.array(sums)[:, :feature_count] / counts[:, None].astype(np.float32)


class RegionDescriptor(NamedTuple):
    """The data needed to gather one region's rows from the shard."""

    region: int
    span: tuple[int, int]
    cell: Cell | None  # None without overlap rows
    neighbor_spans: np.ndarray  # spans of nearby leaves
    distance_bounds: np.ndarray  # no row of a nearby leaf is nearer to the cell
    overlap_row_count: int

    @property
    def max_row_count(self) -> int:
        return self.span[1] - self.span[0] + self.overlap_row_count


class GatheredRows(NamedTuple):
    rows: np.ndarray  # owned ones first
    n_owned: int
    reach: float


class RegionLocator:
    def __init__(self, layout: Layout, max_rows: int, overlap: float) -> None:
        self._layout, self._max_rows, self._overlap = layout, max_rows, overlap
        self._leaves = layout.forest.leaves

    def __len__(self) -> int:
        return len(self._leaves)

    def get_descriptor(self, region: int) -> RegionDescriptor:
        (forest, spans, centroids), leaf = self._layout, self._leaves[region]
        start, stop = spans[region].tolist()
        overlap_row_count = round(self._overlap * (stop - start)) if stop - start <= self._max_rows else 0
        if not overlap_row_count:
            return RegionDescriptor(region, (start, stop), None, spans[:0], np.empty(0), 0)
        neighbor_leaves = np.empty(round(_NEIGHBOR_LEAF_COUNT * (0.5 + self._overlap)), np.int64)
        root, frontier = find_root(forest, leaf), np.empty((len(forest.nodes), 2))
        neighbor_leaves = neighbor_leaves[
            : find_nearby_leaves(*forest[:2], root, centroids[region], frontier, neighbor_leaves)
        ]
        neighbor_leaves = np.sort(neighbor_leaves[neighbor_leaves != region])
        neighbor_spans, cell, bounds = spans[neighbor_leaves], get_cell(forest, leaf), np.empty(len(neighbor_leaves))
        neighbor_spans[:, 1] = np.minimum(neighbor_spans[:, 1], neighbor_spans[:, 0] + self._max_rows)
        compute_distance_bounds(forest.nodes, root, self._leaves[neighbor_leaves], cell.nodes, cell.sides, bounds)
        return RegionDescriptor(region, (start, stop), cell, neighbor_spans, bounds, overlap_row_count)


def _compute_neighbor_distances(
    descriptor: RegionDescriptor, read_span: Callable[[int, int], np.ndarray]
) -> list[tuple[list[int], np.ndarray]]:
    """Return the span and the rows' distances of each nearby leaf that may hold an overlap row, in shard order."""
    assert descriptor.cell is not None
    spans, bounds, needed_count = (
        descriptor.neighbor_spans.tolist(),
        descriptor.distance_bounds.tolist(),
        descriptor.overlap_row_count,
    )
    neighbors: list[tuple[list[int], np.ndarray]] = []
    max_distance, row_count = np.inf, 0
    for bound, span in sorted(zip(bounds, spans, strict=True)):
        if bound > 0 and row_count >= needed_count and max_distance == np.inf:
            max_distance = _find_kth_smallest(np.concatenate([block for _, block in neighbors]), needed_count)
        if bound > max_distance:
            break
        neighbors.append((span, distances := np.empty(span[1] - span[0])))
        compute_cell_distances(*descriptor.cell, read_span(*span), distances)
        row_count += len(distances)
    return sorted(neighbors, key=lambda neighbor: neighbor[0])


def gather_region_rows(descriptor: RegionDescriptor, read_span: Callable[[int, int], np.ndarray]) -> GatheredRows:
    """Copy out a region's owned and overlap rows. A result of `read_span` is valid until its next call."""
    if not len(descriptor.neighbor_spans):
        rows = read_span(*descriptor.span).copy()
        return GatheredRows(rows, len(rows), 0.0)
    spans, blocks = zip(*_compute_neighbor_distances(descriptor, read_span), strict=True)
    distances, owned = np.concatenate(blocks), read_span(*descriptor.span)
    n_overlap = min(descriptor.overlap_row_count, int(np.count_nonzero(distances < UNREACHABLE_DISTANCE)))
    rows, max_distance = np.empty((len(owned) + n_overlap, owned.shape[1]), np.float32), 0.0
    rows[: len(owned)], count = owned, len(owned)
    if n_overlap:
        max_distance = _find_kth_smallest(distances, n_overlap)
        _break_ties(distances, max_distance, n_overlap)
        for span, stop in zip(spans, accumulate(map(len, blocks)), strict=True):
            count += _copy_near_rows(
                read_span(*span), distances[stop - span[1] + span[0] : stop], max_distance, rows[count:]
            )
    return GatheredRows(rows, len(owned), max_distance * 1.001)


def _find_kth_smallest(values: np.ndarray, k: int) -> float:
    (values := values.copy()).partition(k - 1)
    return float(values[k - 1])


@compile_strict
def _break_ties(distances: np.ndarray, max_distance: float, count: int) -> None:
    """Leave `count` distances of at most `max_distance`. Ties are kept evenly by row number, from every neighbor."""
    tied_count = 0
    for distance in distances:
        count, tied_count = count - (distance < max_distance), tied_count + (distance == max_distance)
    position = kept_count = 0
    for i in range(len(distances) * (tied_count > count)):
        if distances[i] == max_distance:
            is_kept = kept_count < count and position == kept_count * tied_count // count
            distances[i] = max_distance if is_kept else np.inf
            position, kept_count = position + 1, kept_count + is_kept


@compile_strict
def _copy_near_rows(rows: np.ndarray, distances: np.ndarray, max_distance: float, out: np.ndarray) -> int:
    count = 0
    for i in range(len(rows)):
        if distances[i] <= max_distance:
            for k in range(rows.shape[1]):
                out[count, k] = rows[i, k]
            count += 1
    return count


class PartitionedRows(NamedTuple):
    layout: Layout
    shard: Shard
    checksums: np.ndarray  # the start, length and hash of each written part of the shard
