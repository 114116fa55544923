"""f(x) = Σ w_b(x) f_b(x): find the regions that cover each point, visit each region once, and blend."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from streamsvm._utils.compiled import compile_strict
from streamsvm._utils.metrics import find_middle_level
from streamsvm._utils.threads import raise_if_cancelled
from streamsvm.model import intervals
from streamsvm.model.encoder import Encoder
from streamsvm.model.fitted_model import Model
from streamsvm.model.packing import Expansion, evaluate_expansion, measure_scratch, unpack_expansion
from streamsvm.model.region_buffer import RESIDENT_BYTES, count_intact_regions
from streamsvm.model.tree_traversal import find_covering_regions

_KEY_FIELD_MASK = (1 << 20) - 1  # see `find_covering_regions` for the key layout
_FAULT_BYTES = 1 << 17  # the system maps neighbouring pages along with each one touched
# Compiled code returns at these limits, so that Python can release pages and handle SIGINT.
_MAX_BYTES_PER_CALL = 2 << 20
_MAX_WORDS_PER_CALL = 1 << 28


class Coverage(NamedTuple):
    points: np.ndarray
    regions: np.ndarray
    weights: np.ndarray


@compile_strict
def _blend_regions(
    words: np.ndarray,
    starts: np.ndarray,
    scratch_sizes: np.ndarray,
    keys: np.ndarray,
    weights: np.ndarray,
    points: np.ndarray,
    trend: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Add entries up to an unverified region or a call limit. Return the remaining count and the bytes accessed."""
    scores, previous, accessed_bytes, evaluated_words = out[len(out) - 1], -1, 0, 0
    for entry in range(len(keys)):
        region, i = keys[entry] >> 40, (keys[entry] >> 20) & _KEY_FIELD_MASK
        n_words = starts[region + 1] - starts[region]
        if evaluated_words > _MAX_WORDS_PER_CALL:
            return len(keys) - entry, accessed_bytes
        if region != previous:
            if not 0 < scratch_sizes[region] <= len(scratch) or accessed_bytes > _MAX_BYTES_PER_CALL:
                return len(keys) - entry, accessed_bytes
            accessed_bytes += 4 * n_words + min(4 * (starts[region] - starts[previous + 1]), _FAULT_BYTES)
            previous = region
        evaluated_words += n_words
        evaluate_expansion(words[starts[region] : starts[region + 1]], points[i], trend[i], scratch, scores)
        for o in range(len(scores)):
            out[i, o] += weights[keys[entry] & _KEY_FIELD_MASK] * scores[o]
    return 0, accessed_bytes


@compile_strict
def _measure_scratch_sizes(
    words: np.ndarray, starts: np.ndarray, n_features: int, n_outputs: int, out: np.ndarray
) -> None:
    for index in range(len(starts) - 1):
        out[index] = max(measure_scratch(words[starts[index] : starts[index + 1]], n_features, n_outputs), 0)


class Predictor:
    """Thread-safe inference. A row's result does not depend on the other rows of its batch."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._scratch_sizes = np.zeros(len(model.checksums), np.int64)  # 0 until the region is verified
        self._max_scratch_size = 0
        self._accessed_bytes = 0  # bytes of the mapped model, by all threads, since they were last released
        self._spacings: dict[int, intervals.Spacing] = {}  # by region, and -1 for the probes
        self._n_outputs = model.n_outputs
        self._traversal_scratch_size = len(model.boxes) + 2 * len(model.forest.nodes) + 2

    def read_expansion(self, region: int) -> Expansion:
        """One region's model, checked against its checksum."""
        model = self.model
        model.blobs.load_regions(range(region, region + 1))
        words = model.blobs.words[model.starts[region] : model.starts[region + 1]]
        try:
            if xxhash.xxh3_64_intdigest(words.data) != model.checksums[region]:
                raise ValueError("its checksum does not match")
            return unpack_expansion(words, len(model.encoder.columns), self._n_outputs)
        except ValueError as error:
            raise ValueError(f"Region {region} of the model file is damaged: {error}") from None

    def _verify_regions(self, regions: range) -> None:
        """Verify the first region or raise, and the others as far as they are intact."""
        model, regions = self.model, self.model.blobs.load_regions(regions)
        starts, words = model.starts[regions.start : regions.stop + 1], model.blobs.words
        count = count_intact_regions(
            words[starts[0] : starts[-1]].data.cast("B"), starts, model.checksums[regions.start :]
        )
        sizes = self._scratch_sizes[regions.start :]
        _measure_scratch_sizes(words, starts[: count + 1], len(model.encoder.columns), self._n_outputs, sizes)
        self._record_page_access(4 * int(starts[-1] - starts[0]))
        if not sizes[0]:
            self.read_expansion(regions.start)  # raises, with the cause

    def _iter_coverage_batches(self, points: np.ndarray) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Yield batches of points, each with its entries sorted by region."""
        model, start = self.model, 0
        scratch = np.empty(self._traversal_scratch_size)
        capacity = min(8 * len(points) + 64, _KEY_FIELD_MASK)
        while start < len(points):
            keys, weights = np.empty(capacity, np.int64), np.empty(capacity)
            batch = points[start : start + _KEY_FIELD_MASK]
            point_count, count = find_covering_regions(
                *model.forest, model.boxes, model.smooth, batch, scratch, keys, weights
            )
            if point_count:
                keys = keys[:count]
                keys.sort()
                yield start, start + point_count, keys, weights
            elif capacity == _KEY_FIELD_MASK:
                raise ValueError(f"A point lies in more than {_KEY_FIELD_MASK:,} regions")
            start, capacity = start + point_count, min(4 * capacity, _KEY_FIELD_MASK)

    def compute_coverage(self, points: np.ndarray) -> Coverage:
        """Every pair of an encoded point and a region that has weight there."""
        parts = [
            (start + ((keys >> 20) & _KEY_FIELD_MASK), keys >> 40, weights[keys & _KEY_FIELD_MASK])
            for start, _, keys, weights in self._iter_coverage_batches(points)
        ]
        return Coverage(*map(np.concatenate, zip(*parts, strict=True)))

    def compute_link_scores(self, points: np.ndarray) -> np.ndarray:
        """The combination of the regions and the base model, before the inverse link and the target's scale."""
        model = self.model
        base_scores = 0.0 if model.base_model.is_empty else model.base_model.compute_scores(points)
        return model.combination.combine_scores(self.compute_region_scores(points), base_scores)

    def compute_scores(self, points: np.ndarray) -> np.ndarray:
        """Log odds or values at encoded points, of shape (points, outputs)."""
        model, scores = self.model, self.compute_link_scores(points)
        if model.classes is not None:
            return scores
        if model.target_names:
            return model.target_scales.decode_scores(scores)
        values = model.loss.link.compute_means(scores) / model.target_factor + model.target_centre
        if model.minimum is not None:
            np.maximum(values, model.minimum, out=values)
        return values if self._n_outputs == 1 else sort_quantiles(values, model.levels)

    @cached_property
    def interval_encoder(self) -> Encoder:
        return intervals.build_interval_encoder(self.model.encoder)

    def compute_intervals(self, points: np.ndarray, coverage: float) -> np.ndarray:
        """Lower and upper bounds, of shape (points, 2).

        Points from `interval_encoder` also count the distance beyond a feature's training range.
        """
        model = self.model
        model.check_single_target("predict_interval")
        quantiles = model.intervals.find_quantiles(coverage)
        extrapolated = intervals.extrapolate_warps(model.encoder, points)
        points = np.ascontiguousarray(points[:, : extrapolated.shape[1]])
        predictions = self.compute_scores(points)[:, find_middle_level(model.levels)]
        inputs = intervals.append_predictions(points, (predictions - model.target_centre) * model.target_factor)
        noise = intervals.compute_local_noise(model.intervals.noise_model, inputs)
        scales = model.intervals.widen_scales(noise, *self._blend_distance_effects(points, extrapolated).T)
        # Distance widens both sides, even where the two quantiles have the same sign.
        offsets = noise[:, None] * quantiles + (scales - noise)[:, None] * np.abs(quantiles) * [-1, 1]
        bounds = predictions[:, None] + offsets / model.target_factor
        return bounds if model.minimum is None else np.maximum(bounds, model.minimum)

    def _blend_distance_effects(self, points: np.ndarray, extrapolated: np.ndarray) -> np.ndarray:
        coverage, effects = self.compute_coverage(points), np.zeros((len(points), 2))
        order = np.argsort(coverage.regions, kind="stable")
        for entries in np.split(order, np.flatnonzero(np.diff(coverage.regions[order])) + 1):
            raise_if_cancelled()
            region, rows = int(coverage.regions[entries[0]]), coverage.points[entries]
            expansion = self.read_expansion(region)
            self._record_page_access(expansion.points.nbytes + expansion.coefficients.nbytes + _FAULT_BYTES)
            if expansion.points.shape[1] < 2:
                region, expansion = -1, self._probe_expansion
            if region not in self._spacings:
                self._spacings[region] = intervals.measure_spacing(expansion)
            region_effects = intervals.compute_distance_effects(expansion, self._spacings[region], extrapolated[rows])
            effects[rows] += coverage.weights[entries, None] * region_effects
        return effects

    @cached_property
    def _probe_expansion(self) -> Expansion:
        return intervals.build_probe_expansion(self.model.probes)

    def compute_region_scores(self, points: np.ndarray) -> np.ndarray:
        """The blend of the regions' scores, before the base model and the calibration."""
        model = self.model
        trend = model.loss.link.convert_offsets(model.trend.evaluate(points))
        out = np.zeros((len(points) + 1, self._n_outputs))  # the last row is scratch
        words, starts = model.blobs.words, model.starts
        for start, stop, keys, weights in self._iter_coverage_batches(points):
            while len(keys):
                raise_if_cancelled()
                scratch = np.empty(self._max_scratch_size, np.float32)
                arguments = keys, weights, points[start:stop], trend[start:stop], scratch
                remaining_count, accessed_bytes = _blend_regions(
                    words, starts, self._scratch_sizes, *arguments, out[start:]
                )
                self._record_page_access(accessed_bytes)
                keys = keys[len(keys) - remaining_count :]
                if remaining_count:
                    self._prepare_next_region(keys)
        return out[:-1]

    def _prepare_next_region(self, keys: np.ndarray) -> None:
        """Verify the region of the first key, and grow the scratch size to fit it."""
        region, starts = int(keys[0]) >> 40, self.model.starts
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
            self.model.blobs.release()


def sort_quantiles(values: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Sorting never raises the summed loss, and leaves each column at the index of its level."""
    return np.sort(values, axis=1)[:, np.argsort(np.argsort(levels))]
