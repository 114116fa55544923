"""Selecting the hyperparameters and the region shape that all regions share."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.threads import open_thread_map
from streamsvm.config import FitConfig
from streamsvm.partitioning.overlap import RegionShape
from streamsvm.preprocessing.encoding import encode_features
from streamsvm.svm.least_squares import estimate_direct_work
from streamsvm.svm.problem import Hyperparameters
from streamsvm.svm.task import estimate_residual_scale
from streamsvm.tuning.out_of_fold import Validator
from streamsvm.tuning.region_training import MIN_VALIDATION_ROWS
from streamsvm.tuning.search import Candidate, Search, convert_width, measure_width

_UNTRAINED_KERNELS = ("matern12", "matern32", "rbf")  # from rough to smooth
_INITIAL_C = 4.0  # of the squared error, without a trained metric
_MAX_REGION_VALUES = 1 << 19  # of a region's coefficients, with which many classes stay within the smallest budget


class Tuning(NamedTuple):
    hyperparameters: Hyperparameters
    shape: RegionShape


def list_region_shapes(config: FitConfig, output_count: int) -> list[RegionShape]:
    """Return the shapes that the search may select, from the cheapest."""
    size, overlap = config.partition.region_size, config.partition.overlap
    shapes = (
        RegionShape(size or one[0], one[1] if overlap is None else overlap) for one in config.search.region_shapes
    )
    first, *others = sorted(set(shapes))
    return [
        first,
        *(one for one in others if one.max_row_count * min(output_count, one.max_row_count) <= _MAX_REGION_VALUES),
    ]


def _make_start(validator: Validator) -> Hyperparameters:
    """Return the trained hyperparameters, as far as the user's kernel, loss and parameters let them apply."""
    svm, loss, metric, sample = validator.config.svm, validator.task.loss, validator.metric, validator.sample
    start = metric.hyperparameters
    if start is None:
        statistics = sample.select_rows(slice(validator.config.sample.statistics_rows))
        width = np.sqrt(encode_features(metric.encoder, statistics).var(axis=0, dtype=np.float64).sum()) or 1.0
        noise = 0.5 * estimate_residual_scale(statistics.targets - np.median(statistics.targets, axis=0))
        kernel = _UNTRAINED_KERNELS[0]
        start = Hyperparameters(
            kernel, convert_width(kernel, 1.0 if svm.normalizes_regions else 2 * width), _INITIAL_C, noise=noise
        )
    kernel = (svm.kernels or [start.kernel])[0]
    gamma = start.gamma if kernel == start.kernel else convert_width(kernel, measure_width(start))
    return start._replace(
        kernel=kernel,
        gamma=svm.gammas[len(svm.gammas) // 2] if svm.gammas else float(gamma),
        C=svm.c_values[len(svm.c_values) // 2] if svm.c_values else loss.convert_least_squares_c(start.C),
    )


def _compute_scale_gamma(validator: Validator) -> float:
    """Return scikit-learn's 1 / (n_features · X.var()), for the coordinates that the kernel is applied to."""
    encoder, weights = validator.metric.encoder, np.abs(validator.sample.weights, dtype=np.float64)
    points = encode_features(encoder, validator.sample)
    means = np.einsum("i,ij->j", weights, points) / weights.sum()
    variances = np.einsum("i,ij,ij->j", weights, points, points) / weights.sum() - np.square(means)
    if validator.config.encoder.scaling is None:  # X.var() includes the differences between the features' means
        means += encoder.columns["centre"]
    total_variance = variances.sum() + len(means) * means.var()
    return float(np.float32(1 / total_variance)) if total_variance > 1e-30 else 1.0


def search_hyperparameters(validator: Validator, row_count: int, thread_count: int) -> Tuning:
    config, task, svm, loss = validator.config, validator.task, validator.config.svm, validator.task.loss
    start, shapes = _make_start(validator), list_region_shapes(config, task.output_count)
    while len(shapes) > 1 and _estimate_work(shapes[1], row_count) <= config.search.free_work:
        del shapes[0]
    if svm.has_scale_gamma and not svm.normalizes_regions:
        start = start._replace(gamma=_compute_scale_gamma(validator))
    if not loss.has_target:  # the one-class SVM's 1 / (nu · total weight), for the rows of a full region
        mean_weight = validator.sample.weights.mean(dtype=np.float64) * validator.encoding.targets.weight_unit
        return Tuning(
            start._replace(C=1 / (task.levels[0] * min(row_count, shapes[0].max_row_count) * mean_weight)), shapes[0]
        )
    # The metric's training was this search already, unless float32 limited it or the anchors were not held out.
    is_trained = (
        svm.is_automatic
        and loss.is_least_squares
        and config.search.max_trained_c > start.C
        and validator.holdout is None
    )
    needs_epsilon = task.epsilon is None and loss.epsilon_fraction > 0
    if (len(shapes) == 1 and is_trained) or (svm.is_fixed and svm.is_unscaled and not needs_epsilon):
        return Tuning(start, shapes[0])
    search_config, search_rows = config.search, config.search.search_rows
    if svm.penalty_strength:
        splits, shapes = [validator.build_training_split(search_rows)], shapes[:1]
        search_config = replace(search_config, min_score=0.0, work_penalty=0.0)
    else:
        splits = list(validator.iter_near_splits(search_rows))
    if sum(split.queries.row_count for split in splits) < MIN_VALIDATION_ROWS:
        return Tuning(start, shapes[0])
    y = task.expand_targets(np.concatenate([split.queries.targets for split in splits]).T)
    weights, shape = np.concatenate([split.queries.weights for split in splits]), shapes[0]

    with open_thread_map(thread_count) as thread_map:

        def evaluate(hyperparameters: Hyperparameters, candidate_shape: RegionShape | None = None) -> Candidate:
            results = [
                validator.predict_split(split, hyperparameters, candidate_shape or shape, thread_map)
                for split in splits
            ]
            scores = np.hstack([result.scores for result in results])
            losses = weights * (loss.compute_validation_losses(y, scores, np.array(task.levels)) + results[0].penalty)
            work = search_config.fixed_work + row_count * (search_config.row_work + results[0].work)
            logger.debug(
                "%s with %s has the loss %.6g and the work %.3g",
                hyperparameters,
                candidate_shape or shape,
                losses.mean(),
                work,
            )
            return Candidate(hyperparameters, losses, work, estimate_residual_scale(y - scores))

        search = Search(evaluate, evaluate(start), svm, search_config, loss.is_least_squares)
        if not is_trained:
            if validator.base_models is not None:
                search.search_offset_fraction()
            is_smooth = loss.is_least_squares and search_config.max_trained_c <= start.C
            search.search_kernels(svm.kernels or (("rbf",) * is_smooth if svm.is_learned else _UNTRAINED_KERNELS))
        for larger_shape in shapes[1:]:
            if not search.try_candidate(evaluate(search.best.hyperparameters, larger_shape)):
                break
            shape = larger_shape
        if not is_trained and shape != shapes[0]:
            search.search_scales()
    return Tuning(search.best.hyperparameters._replace(noise=search.best.noise), shape)


def _estimate_work(shape: RegionShape, row_count: int) -> float:
    return -(-row_count // shape.size) * estimate_direct_work(min(shape.max_row_count, row_count))
