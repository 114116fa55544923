"""f(x) = Σ w_b(x) f_b(x): find the regions that cover each point, visit each region once, and blend."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.model.packing import Expansion, measure_scratch, unpack_expansion
from streamsvm.model.region_buffer import RESIDENT_BYTES, RegionBuffer, count_intact_regions
from streamsvm.model.region_evaluation import KernelConstants, Queries, add_region_scores
from streamsvm.model.tree import Forest
from streamsvm.model.tree_traversal import KEY_FIELD_MASK, find_covering_regions

_FAULT_BYTES = 1 << 17  # the system maps neighbouring pages along with each one touched
# Compiled code returns at these limits, so that Python can release pages and handle SIGINT.
_MAX_BYTES_PER_CALL = 2 << 20
_MAX_VALUES_PER_CALL = 1 << 28


@dataclass(frozen=True, eq=False)
class Regions:
    """The partition divides encoded points. The kernels take their coordinates, `points @ metric`."""

    forest: Forest
    boxes: np.ndarray
    smooth: bool
    metric: np.ndarray  # without rows, the points are the coordinates
    kernel_constants: KernelConstants
    summaries: np.ndarray
    starts: np.ndarray  # of each region's words, and their end
    checksums: np.ndarray
    buffer: RegionBuffer

    @property
    def dimension_count(self) -> int:
        return (self.metric if len(self.metric) else self.forest.directions).shape[1]

    def compute_coordinates(self, points: np.ndarray) -> np.ndarray:
        if not len(self.metric):
            return points
        coordinates = np.zeros((len(points), self.dimension_count), points.dtype)
        _multiply_rows(points, self.metric, coordinates)
        return coordinates


class Coverage(NamedTuple):
    points: np.ndarray
    regions: np.ndarray
    weights: np.ndarray


class RegionScores(NamedTuple):
    scores: np.ndarray  # (outputs, points)
    supports: np.ndarray  # from 1 at a support vector to 0 far from all


@compile_strict
def _multiply_rows(rows: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Unlike that of BLAS, the rounding of a row does not depend on its batch."""
    for i in range(len(rows)):
        total = out[i]
        for column in range(len(matrix)):
            value, factors = rows[i, column], matrix[column]
            for k in range(len(total)):
                total[k] += value * factors[k]


@compile_strict
def _blend_regions(
    words: np.ndarray,
    starts: np.ndarray,
    scratch_sizes: np.ndarray,
    constants: KernelConstants,
    keys: np.ndarray,
    weights: np.ndarray,
    queries: Queries,
    scratch: np.ndarray,
) -> tuple[int, int]:
    """Add entries up to an unverified region or a call limit. Return their count and the bytes accessed."""
    first, previous, accessed_bytes, value_count = 0, -1, 0, 0
    while first < len(keys) and accessed_bytes <= _MAX_BYTES_PER_CALL and value_count <= _MAX_VALUES_PER_CALL:
        region, stop = keys[first] >> 40, first
        if not 0 < scratch_sizes[region] <= len(scratch):
            break
        while stop < len(keys) and keys[stop] >> 40 == region and value_count <= _MAX_VALUES_PER_CALL:
            stop, value_count = stop + 1, value_count + scratch_sizes[region]
        region_words = words[starts[region] : starts[region + 1]]
        add_region_scores(region_words, constants, keys[first:stop], weights, queries, scratch)
        accessed_bytes += 4 * len(region_words) + min(4 * (starts[region] - starts[previous + 1]), _FAULT_BYTES)
        first, previous = stop, region
    return first, accessed_bytes


@compile_strict
def _measure_scratch_sizes(
    words: np.ndarray, starts: np.ndarray, column_count: int, output_count: int, out: np.ndarray
) -> None:
    for index in range(len(starts) - 1):
        out[index] = max(measure_scratch(words[starts[index] : starts[index + 1]], column_count, output_count), 0)


class RegionBlender:
    """Thread-safe. It verifies each region on first use, and a row's result does not depend on its batch."""

    def __init__(self, regions: Regions, output_count: int) -> None:
        self.regions, self._output_count = regions, output_count
        self._scratch_sizes = np.zeros(len(regions.checksums), np.int64)  # 0 until the region is verified
        self._max_scratch_size = 0
        self._accessed_bytes = 0  # bytes of the mapped model, by all threads, since they were last released

    def read_words(self, region: int) -> np.ndarray:
        """Return one region's packed model, after verifying it."""
        regions = self.regions
        if not self._scratch_sizes[region]:
            self._verify_regions(range(region, region + 1))
        words = regions.buffer.words[regions.starts[region] : regions.starts[region + 1]]
        self._record_page_access(words.nbytes + _FAULT_BYTES)
        return words

    def read_expansion(self, region: int) -> Expansion:
        return unpack_expansion(self.read_words(region), self.regions.dimension_count, self._output_count)

    def _verify_regions(self, indices: range) -> None:
        """Verify the first region or raise, and the others as far as they are intact."""
        regions, indices = self.regions, self.regions.buffer.load_regions(indices)
        starts, words = regions.starts[indices.start : indices.stop + 1], regions.buffer.words
        data, sizes = words[starts[0] : starts[-1]].data.cast("B"), self._scratch_sizes[indices.start :]
        count = count_intact_regions(data, starts, regions.checksums[indices.start :])
        _measure_scratch_sizes(words, starts[: count + 1], regions.dimension_count, self._output_count, sizes)
        self._record_page_access(len(data))
        try:
            if not count:
                raise ValueError("its checksum does not match")
            if not sizes[0]:
                unpack_expansion(words[starts[0] : starts[1]], regions.dimension_count, self._output_count)
        except ValueError as error:
            raise ValueError(f"Region {indices.start} of the model file is damaged: {error}") from None

    def iter_coverage_batches(self, points: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the first point of each batch, with its entries sorted by region."""
        regions, start = self.regions, 0
        scratch = np.empty(len(regions.boxes) + 2 * len(regions.forest.nodes) + 2)
        capacity = min(8 * len(points) + 64, KEY_FIELD_MASK)
        while start < len(points):
            keys, weights = np.empty(capacity, np.int64), np.empty(capacity)
            batch = points[start : start + KEY_FIELD_MASK]
            point_count, count = find_covering_regions(
                *regions.forest, regions.boxes, regions.smooth, batch, scratch, keys, weights
            )
            if point_count:
                keys = keys[:count]
                keys.sort()
                yield start, keys, weights
            elif capacity == KEY_FIELD_MASK:
                raise ValueError(f"A point lies in more than {KEY_FIELD_MASK:,} regions")
            start, capacity = start + point_count, min(4 * capacity, KEY_FIELD_MASK)

    def compute_coverage(self, points: np.ndarray) -> Coverage:
        """Every pair of an encoded point and a region that has weight there."""
        parts = [
            (start + (keys >> 20 & KEY_FIELD_MASK), keys >> 40, weights[keys & KEY_FIELD_MASK])
            for start, keys, weights in self.iter_coverage_batches(points)
        ]
        return Coverage(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_scores(self, points: np.ndarray, trends: np.ndarray | None = None) -> RegionScores:
        regions, supports = self.regions, np.zeros(len(points))
        trends = np.zeros(len(points)) if trends is None else trends
        coordinates, scores = regions.compute_coordinates(points), np.zeros((len(points), self._output_count))
        for start, keys, weights in self.iter_coverage_batches(points):
            queries = Queries(coordinates[start:], trends[start:], scores[start:], supports[start:])
            while len(keys):
                raise_if_cancelled()
                self._prepare_next_region(keys)
                arguments = regions.buffer.words, regions.starts, self._scratch_sizes, regions.kernel_constants, keys
                count, accessed_bytes = _blend_regions(
                    *arguments, weights, queries, np.empty(self._max_scratch_size, points.dtype)
                )
                self._record_page_access(accessed_bytes)
                keys = keys[count:]
        return RegionScores(scores.T, supports)

    def prepare_regions(self, keys: np.ndarray) -> int:
        """Verify the regions of all sorted `keys`, and return the scratch size that they need."""
        regions = keys >> 40
        while not (sizes := self._scratch_sizes[regions]).all():
            self._prepare_next_region(keys[sizes.argmin() :])
        return int(sizes.max())

    def _prepare_next_region(self, keys: np.ndarray) -> None:
        """Verify the region of the first key, and grow the scratch size to fit it."""
        region, starts = int(keys[0]) >> 40, self.regions.starts
        if not self._scratch_sizes[region]:
            # A call costs as much as several regions, so the regions of the next keys are verified along with it.
            end = starts.searchsorted(starts[region] + _MAX_BYTES_PER_CALL // 4)
            last = int(keys[keys.searchsorted(end << 40) - 1]) >> 40
            self._verify_regions(range(region, last + 1))
        self._max_scratch_size = max(self._max_scratch_size, int(self._scratch_sizes[region]))

    def _record_page_access(self, n_bytes: int) -> None:
        self._accessed_bytes += n_bytes
        if self._accessed_bytes > RESIDENT_BYTES:
            self._accessed_bytes = 0
            self.regions.buffer.release()
