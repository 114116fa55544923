"""Each level's effect on the target, from all rows, shrunk as a random effect."""

from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm.config import EncoderConfig
from streamsvm.io import Chunk
from streamsvm.preprocessing.encoding import TargetEncoding
from streamsvm.preprocessing.sampling import Sample
from streamsvm.preprocessing.training_data import ChunkReference, TrainingData
from streamsvm.validation.scheme import FOLD_COUNT

_PRIOR_ROW_RANGE = (0.5, 1e4)


class Responses(NamedTuple):
    """A few bounded, centred functions of the target: random directions where it has more outputs."""

    is_classification: bool
    bounds: np.ndarray  # (2, targets)
    directions: np.ndarray  # (classes or targets, responses)
    means: np.ndarray

    def compute_values(self, targets: np.ndarray) -> np.ndarray:
        if self.is_classification:
            return self.directions[targets[:, 0].astype(np.intp)] - self.means
        return targets.clip(*self.bounds) @ self.directions - self.means


def fit_responses(sample: Sample, class_count: int, max_count: int, clip_level: float, seed: int) -> Responses:
    count = class_count or sample.targets.shape[1]
    directions = np.eye(count)[:, bool(class_count) :]
    if directions.shape[1] > max_count:
        directions = np.random.default_rng(seed).standard_normal((count, max_count))
    bounds = np.quantile(sample.targets, [clip_level, 1 - clip_level], axis=0)
    is_rare = bounds[0] == bounds[1]  # clipping would erase the target
    bounds[:, is_rare] = sample.targets[:, is_rare].min(axis=0), sample.targets[:, is_rare].max(axis=0)
    responses = Responses(class_count > 0, bounds, directions, np.zeros(directions.shape[1]))
    return responses._replace(means=np.average(responses.compute_values(sample.targets), 0, np.abs(sample.weights)))


class LevelStatistics(NamedTuple):
    sums: dict[int, np.ndarray]  # by feature: (row counts, weights and then each response, folds, levels + 1)
    squares: np.ndarray  # the weighted sum of each squared response


def _sum_chunk(
    targets: TargetEncoding, responses: Responses, lengths: dict[int, int], reference: ChunkReference, chunk: Chunk
) -> tuple[np.ndarray, dict[int, tuple[np.ndarray, np.ndarray]]]:
    """Return only the cells that the chunk holds, as a category may have far more."""
    sample, sums = targets.encode_chunk(chunk, reference.row_indices), {}
    values = responses.compute_values(sample.targets).T
    columns = [None, weights := sample.weights.astype(np.float64), *(weights * values)]
    for feature, length in lengths.items():
        cells = sample.folds * np.intp(length) + np.fmin(sample.features[:, feature], length - 1).astype(np.intp)
        (used,) = np.nonzero(np.bincount(cells))
        sums[feature] = used, np.array([np.bincount(cells, column)[used] for column in columns], np.float32)
    return np.square(values) @ np.abs(weights), sums


def sum_levels(
    data: TrainingData, targets: TargetEncoding, responses: Responses, features: list[int]
) -> LevelStatistics:
    lengths, count = {feature: len(data.schema.categories[feature]) + 1 for feature in features}, len(responses.means)
    totals = LevelStatistics(
        {feature: np.zeros((2 + count, FOLD_COUNT, length)) for feature, length in lengths.items()}, np.zeros(count)
    )

    def add_sums(result: tuple[np.ndarray, dict]) -> None:
        totals.squares[:] += result[0]
        for feature, (cells, sums) in result[1].items():
            totals.sums[feature].reshape(len(sums), -1)[:, cells] += sums

    if features:
        data.reduce_chunks("Counting levels", partial(_sum_chunk, targets, responses, lengths), add_sums)
    return totals


def estimate_effects(sums: np.ndarray, squares: np.ndarray, has_groups: bool, config: EncoderConfig) -> np.ndarray:
    """Return an array of shape (responses, 1 + folds, levels): the effects from all rows, then without each fold."""
    counts, weights, response_sums = sums[0].sum(axis=0), sums[1].clip(min=0), sums[2:]
    total_weights, total_sums = weights.sum(axis=0), response_sums.sum(axis=1)
    # The analysis of variance estimates the variance within levels and that of their effects.
    level_count, between = (
        np.count_nonzero(counts),
        np.square(total_sums) @ (1 / np.where(total_weights, total_weights, np.inf)),
    )
    within = (np.maximum(squares - between, 0) + 1e-12) / max(counts.sum() - level_count, 1)
    effect_variances = (between - level_count * within) / total_weights.sum()
    priors = np.clip(within / np.maximum(effect_variances, 1e-100), *_PRIOR_ROW_RANGE)
    is_left_out = np.outer(np.arange(FOLD_COUNT + 1) > 0, (counts < config.in_fold_level_rows) | has_groups)
    folds = np.arange(FOLD_COUNT + 1) - 1
    effects = total_sums[:, None] - response_sums[:, folds] * is_left_out
    effects /= total_weights - weights[folds] * is_left_out + priors[:, None, None]
    spreads = np.sqrt(np.square(effects[:, 0]) @ counts / counts.sum())
    return effects / np.where(spreads > 0, spreads, 1)[:, None, None]
