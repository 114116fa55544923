"""A bounded, binned sample. A row's probability follows its weight, relative to the total weight of its class."""

from typing import NamedTuple

import numpy as np

from streamsvm.base_model.blocks import BlockKeys
from streamsvm.config import BaseModelConfig
from streamsvm.io import Chunk
from streamsvm.model.binning import MAX_BINS, fill_bins, pad_to_blocks
from streamsvm.preprocessing.encoding import Encoding, encode_features
from streamsvm.preprocessing.sampling import Sample, draw_uniforms
from streamsvm.preprocessing.training_data import ChunkReference, TrainingData
from streamsvm.svm.task import Task

NO_FOLD = 255  # of the padding
_TRANSPOSED_ROWS = 512  # a block stays in the cache


class Binning(NamedTuple):
    edges: np.ndarray  # (features, MAX_BINS): each bin's upper edge, then infinity
    means: np.ndarray  # of the values in each bin
    bounds: np.ndarray  # (features, 2): the smallest and the largest value

    @property
    def bin_counts(self) -> np.ndarray:
        return 1 + np.isfinite(self.edges).sum(axis=1)

    def assign_bins(self, points: np.ndarray) -> np.ndarray:
        bins = np.empty((len(self.edges), len(points)), np.uint8)
        fill_bins(self.edges, points, bins)
        return bins


class BinnedRows(NamedTuple):
    """Arrays with a last axis of rows."""

    bins_by_feature: np.ndarray
    y: np.ndarray
    weights: np.ndarray  # corrected for the sampling
    folds: np.ndarray
    block_keys: np.ndarray


class BinnedSample(NamedTuple):
    """The rows are in their stored order, and padded to whole blocks with rows of weight 0."""

    rows: BinnedRows
    bins: np.ndarray  # (rows, features)
    binning: Binning
    signs: np.ndarray  # of each feature's monotonic constraint


def fit_binning(points: np.ndarray) -> Binning:
    ordered, edges = np.sort(points.T), np.full((points.shape[1], MAX_BINS), np.inf, np.float32)
    means = np.zeros_like(edges)
    for values, feature_edges, feature_means in zip(ordered, edges, means, strict=True):
        steps = _select_steps(values)
        midpoints = 0.5 * values[steps] + 0.5 * values[steps + 1]
        feature_edges[: len(steps)] = np.where(midpoints < values[steps + 1], midpoints, values[steps])
        starts = np.append(0, steps + 1)
        feature_means[: len(starts)] = np.add.reduceat(values, starts, dtype=np.float64) / np.diff(
            starts, append=len(values)
        )
    return Binning(edges, means, ordered[:, [0, -1]])


def _select_steps(ordered: np.ndarray) -> np.ndarray:
    """Split between all distinct values where there are few, else at quantiles that are denser in the tails."""
    steps, bin_count = np.flatnonzero(ordered[1:] > ordered[:-1]), min(MAX_BINS, 2 * int(len(ordered) ** 0.5) + 2)
    if len(steps) < max(bin_count, min(MAX_BINS, len(ordered) // 2)):
        return steps
    levels = np.arange(1, bin_count) / bin_count
    levels = 0.5 * levels + 0.25 * (1 - np.cos(np.pi * levels))
    chosen = np.unique(np.searchsorted(steps, levels * len(ordered)).clip(max=len(steps) - 1))
    # Bins that a frequent value leaves unused are spread over the distinct values.
    return steps[np.union1d(chosen, np.linspace(0, len(steps) - 1, bin_count - 1 - len(chosen)).astype(np.intp))]


def join_binned_rows(parts: list[BinnedRows], binning: Binning, signs: np.ndarray) -> BinnedSample:
    """Empty `parts`, so that their memory is released."""
    row_count = sum(len(part.weights) for part in parts)
    padding = BinnedRows._make(
        np.zeros((*array.shape[:-1], pad_to_blocks(row_count) - row_count), array.dtype) for array in parts[0]
    )
    padding.folds[:] = NO_FOLD
    rows = BinnedRows._make(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, padding, strict=True))
    parts.clear()
    rows.weights[:] /= np.abs(rows.weights).sum(dtype=np.float64) / row_count
    bins = np.empty(rows.bins_by_feature.shape[::-1], np.uint8)
    for start in range(0, len(bins), _TRANSPOSED_ROWS):
        bins[start : start + _TRANSPOSED_ROWS] = rows.bins_by_feature[:, start : start + _TRANSPOSED_ROWS].T
    return BinnedSample(rows, bins, binning, signs)


class _Sampler(NamedTuple):
    encoding: Encoding
    binning: Binning
    block_keys: BlockKeys
    smallest_target: float | None  # None for classes
    rates: np.ndarray  # of each stratum: the probability of a row of weight 1

    def assign_strata(self, sample: Sample) -> np.ndarray:
        """Among counts and costs, the rows above the smallest value are the rare class."""
        y = sample.targets[:, 0]
        return (y if self.smallest_target is None else y > self.smallest_target).astype(np.intp)

    def bin_rows(self, sample: Sample) -> BinnedRows:
        points = encode_features(self.encoding.encoder, sample)
        keys = self.block_keys.compute_keys(points, sample.indices)
        return BinnedRows(self.binning.assign_bins(points), sample.targets.T.copy(), sample.weights, sample.folds, keys)

    def draw_rows(self, reference: ChunkReference, chunk: Chunk) -> BinnedRows:
        sample = self.encoding.targets.encode_chunk(chunk, reference.row_indices)
        probabilities = np.minimum(np.abs(sample.weights) * self.rates[self.assign_strata(sample)], 1)
        if probabilities.min(initial=1) < 1:
            (rows,) = np.nonzero(draw_uniforms(sample.indices, self.encoding.targets.scheme.seed + 1) < probabilities)
            sample = sample._replace(weights=(sample.weights / probabilities).astype(np.float32)).select_rows(rows)
        return self.bin_rows(sample)


def draw_binned_sample(
    data: TrainingData,
    statistics: Sample,
    points: np.ndarray,
    holdout: Sample | None,
    encoding: Encoding,
    block_keys: BlockKeys,
    task: Task,
    config: BaseModelConfig,
) -> BinnedSample:
    """`statistics` is a uniform sample, which gives the sampling rates. Its encoded `points` give the bins."""
    smallest = None if task.class_count else float(statistics.targets[:, 0].min())
    sampler = _Sampler(encoding, fit_binning(points), block_keys, smallest, np.full(max(task.class_count, 2), np.inf))
    max_rows = min(config.max_rows, config.max_sample_bytes // (2 * points.shape[1] + 24 * task.output_count + 16))
    if data.row_count > max_rows:
        strata, weights = sampler.assign_strata(statistics), np.abs(statistics.weights, dtype=np.float64)
        totals = (
            np.abs(data.class_totals) * encoding.targets.class_weights
            if task.class_count
            else np.bincount(strata, weights, 2)
        )
        rates = 1 / np.maximum(totals, 1e-9 * totals.sum())
        factor = _solve_sampling_factor(weights * rates[strata], max_rows / data.row_count)
        sampler = sampler._replace(rates=factor * rates)
    parts = data.map_chunks("Binning", sampler.draw_rows)
    if holdout is not None:
        parts.append(sampler.bin_rows(holdout))
    return join_binned_rows(parts, sampler.binning, encoding.signs)


def _solve_sampling_factor(sizes: np.ndarray, fraction: float) -> float:
    """Return the c for which the mean of min(c·size, 1) is `fraction`."""
    ordered = np.sort(sizes)
    factors = (fraction * len(sizes) - np.arange(len(sizes))[::-1]) / np.cumsum(ordered)
    return float(factors.max())
