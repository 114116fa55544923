"""Overlap: a region also trains on the rows nearest to its cell. Its weight extends to the farthest of them."""

from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm.model.tree import Forest, trace_path
from streamsvm.model.tree_traversal import compute_cell_distances, find_nearby_leaves

_CENTROID_ROWS = 64
_NEIGHBOR_LEAF_COUNT = 16  # leaves searched for each unit of overlap; more changed no error measurably
_MIN_OWNED_FRACTION = 0.25  # of the region size: a smaller leaf has the overlap of one this large


class RegionShape(NamedTuple):
    size: int
    overlap: float

    @property
    def max_row_count(self) -> int:
        return round(self.size * (1 + self.overlap))


class LeafLayout(NamedTuple):
    """A forest, and where its leaves' rows lie in a matrix."""

    forest: Forest
    spans: np.ndarray  # (leaves, 2): start and stop
    centroids: np.ndarray  # (leaves, features)


class RegionRows(NamedTuple):
    rows: np.ndarray  # the owned ones first
    owned_count: int
    reach: float


def build_leaf_layout(forest: Forest, spans: np.ndarray, rows: np.ndarray) -> LeafLayout:
    """Each span's first rows are a random sample of it."""
    centroids = np.zeros((len(spans), forest.directions.shape[1]), np.float32)
    _fill_centroids(rows, spans, centroids)
    return LeafLayout(forest, spans, centroids)


@compile_strict
def _fill_centroids(rows: np.ndarray, spans: np.ndarray, centroids: np.ndarray) -> None:
    for leaf in range(len(spans)):
        sample = rows[spans[leaf, 0] : spans[leaf, 1]][:_CENTROID_ROWS]
        for i in range(len(sample)):
            for k in range(centroids.shape[1]):
                centroids[leaf, k] += sample[i, k] / np.float32(len(sample))


class _Buffers(NamedTuple):
    neighbors: np.ndarray
    frontier: np.ndarray
    path: np.ndarray
    sides: np.ndarray
    indices: np.ndarray
    distances: np.ndarray


class RegionGatherer:
    """Copies regions out of the leaves' rows. It holds buffers, so each thread needs its own."""

    def __init__(self, layout: LeafLayout, shape: RegionShape) -> None:
        self._layout, self._shape, self._leaves = layout, shape, layout.forest.leaves
        node_count, neighbor_count = len(layout.forest.nodes), round(_NEIGHBOR_LEAF_COUNT * (0.5 + shape.overlap))
        self.max_scanned_rows = min(neighbor_count * shape.size, int(layout.spans[:, 1].max()))
        self._buffers = _Buffers(
            np.empty(neighbor_count, np.int64),
            np.empty((node_count, 2)),
            np.empty(node_count, np.int64),
            np.empty(node_count),
            np.empty(self.max_scanned_rows, np.int64),
            np.empty(self.max_scanned_rows),
        )

    def find_rows(self, region: int, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the indices of the region's rows, the owned ones first, and its reach."""
        (start, stop), (size, overlap), buffers = self._layout.spans[region].tolist(), self._shape, self._buffers
        count = round(overlap * max(stop - start, _MIN_OWNED_FRACTION * size)) if stop - start <= size else 0
        scanned_count = _scan_neighbors(self._layout, self._leaves[region], size, rows, buffers) if count else 0
        indices, max_distance = np.arange(start, stop + (count := min(count, scanned_count))), 0.0
        if count:
            distances = buffers.distances[:scanned_count]
            max_distance = float(np.partition(distances, count - 1)[count - 1])
            _select_nearest_rows(buffers.indices, distances, max_distance, indices[stop - start :])
        return indices, max_distance * 1.001

    def gather_rows(self, region: int, rows: np.ndarray) -> RegionRows:
        (indices, reach), (start, stop) = self.find_rows(region, rows), self._layout.spans[region].tolist()
        return RegionRows(rows.take(indices, axis=0), stop - start, reach)


@compile_strict
def _scan_neighbors(layout: LeafLayout, leaf: int, max_rows: int, rows: np.ndarray, buffers: _Buffers) -> int:
    """List the rows of the leaves near the node `leaf`, with their distances from its cell."""
    (nodes, directions, roots), root, count = layout.forest, 0, 0
    for candidate in roots:
        root = candidate if candidate <= leaf else root
    region, depth = nodes[leaf].link, trace_path(nodes, root, leaf, buffers.path, buffers.sides)
    found_count = find_nearby_leaves(
        nodes, directions, root, layout.centroids[region], buffers.frontier, buffers.neighbors
    )
    for neighbor in buffers.neighbors[:found_count]:
        start = layout.spans[neighbor, 0]
        length = min(layout.spans[neighbor, 1] - start, max_rows) * (neighbor != region)
        compute_cell_distances(
            nodes,
            directions,
            buffers.path[:depth],
            buffers.sides,
            rows[start : start + length],
            buffers.distances[count:],
        )
        for i in range(length):
            buffers.indices[count + i] = start + i
        count += length
    return count


@compile_strict
def _select_nearest_rows(indices: np.ndarray, distances: np.ndarray, max_distance: float, out: np.ndarray) -> None:
    """Fill `out`. Rows that tie at `max_distance` are taken evenly from all of them."""
    remaining_count, tie_count = len(out), 0
    for distance in distances:
        remaining_count, tie_count = remaining_count - (distance < max_distance), tie_count + (distance == max_distance)
    count = position = taken_count = 0
    for i in range(len(distances)):
        is_taken = distances[i] < max_distance
        if distances[i] == max_distance:
            is_taken = taken_count < remaining_count and position == taken_count * tie_count // remaining_count
            position, taken_count = position + 1, taken_count + is_taken
        if is_taken:
            out[count], count = indices[i], count + 1
