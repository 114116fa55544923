"""Selecting the hyperparameters and the region shape that all regions share."""

from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.threads import MapFunction, open_thread_map
from streamsvm.config import FitConfig
from streamsvm.partitioning.overlap import RegionShape
from streamsvm.preprocessing.encoding import encode_features
from streamsvm.preprocessing.sampling import concatenate_samples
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
    is_straight: bool = False  # whether the metric's straight variant was selected


def list_region_shapes(config: FitConfig, output_count: int, row_count: int) -> list[RegionShape]:
    """Return the shapes that the search may select, from the cheapest."""
    size, overlap = config.partition.region_size, config.partition.overlap
    defaults = config.search.region_shapes if config.loss.is_least_squares else config.search.iterative_shapes
    min_size = min(row_count // config.search.max_region_count, defaults[-1][0])
    shapes = [RegionShape(size or max(one[0], min_size), one[1] if overlap is None else overlap) for one in defaults]
    if size is None:  # regions that would each hold all rows are one region, with room for the rows of updates
        whole_size = round(row_count * (1 + config.update.max_growth))
        shapes = [
            one._replace(size=whole_size) if one.size < whole_size <= one.max_row_count else one for one in shapes
        ]
    first, *others = sorted(set(shapes))
    return [
        first,
        *(
            one
            for one in others
            if (rows := min(one.max_row_count, row_count)) * min(output_count, rows) <= _MAX_REGION_VALUES
        ),
    ]


def _make_start(validator: Validator, row_count: int) -> Hyperparameters:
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
    gamma, cost = (
        given[len(given) // 2] if given else float(value)
        for given, value in [(svm.gammas, gamma), (svm.c_values, start.C)]
    )
    if svm.has_scale_gamma and not svm.normalizes_regions:
        gamma = _compute_scale_gamma(validator)
    if not loss.has_target:  # the one-class SVM's 1 / (nu · total weight), for the rows of a full region
        mean_weight = sample.weights.mean(dtype=np.float64) * validator.encoding.targets.weight_unit
        region_rows = min(row_count, list_region_shapes(validator.config, 1, row_count)[0].max_row_count)
        cost = 1 / (validator.task.levels[0] * region_rows * mean_weight)
    return start._replace(kernel=kernel, gamma=gamma, C=cost)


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


class _Evaluator:
    """Scores candidates on the same held-out rows."""

    def __init__(self, validator: Validator, row_count: int, shape: RegionShape, thread_map: MapFunction) -> None:
        self.validator, self._row_count, self._thread_map, config = validator, row_count, thread_map, validator.config
        if config.svm.penalty_strength:
            self._splits = [validator.build_training_split(config.search.search_rows)]
        else:
            search_rows = config.search.search_rows // (1 + shape.size // config.search.large_region_size)
            large_rows = min(int(config.search.search_fraction * row_count), validator.sample.row_count)
            splits = validator.iter_near_splits(max(search_rows, large_rows))
            # Without noise, one split tells the candidates apart.
            self._splits = list(islice(splits, 1 if validator.cell_metric.straight else None))
        members = validator.base_models.near.members if validator.base_models else ()
        self._offset_work = config.search.node_work * sum(len(member.model.nodes) for member in members)
        self.query_count = sum(split.queries.row_count for split in self._splits)

    def evaluate(self, shape: RegionShape, hyperparameters: Hyperparameters) -> Candidate:
        task, config, queries = (
            self.validator.task,
            self.validator.config.search,
            concatenate_samples(split.queries for split in self._splits),
        )
        results = [
            self.validator.predict_split(split, hyperparameters, shape, self._thread_map) for split in self._splits
        ]
        y, scores = task.expand_targets(queries.targets.T), np.hstack([result.scores for result in results])
        losses = queries.weights * (
            task.loss.compute_validation_losses(y, scores, np.array(task.levels)) + results[0].penalty
        )
        row_work = config.row_work + results[0].work + self._offset_work * (hyperparameters.offset_fraction > 0)
        work = config.fixed_work + self._row_count * row_work
        logger.debug("%s with %s has the loss %.6g and the work %.3g", hyperparameters, shape, losses.mean(), work)
        return Candidate(hyperparameters, losses, work, estimate_residual_scale(y - scores))

    def start_search(self, shape: RegionShape, start: Hyperparameters) -> Search:
        svm, config = self.validator.config.svm, self.validator.config.search
        config = replace(config, min_score=0.0, work_penalty=0.0) if svm.penalty_strength else config
        return Search(
            partial(self.evaluate, shape),
            self.evaluate(shape, start),
            svm,
            config,
            self.validator.task.loss.is_least_squares,
        )

    def search_shapes(self, search: Search, shapes: list[RegionShape]) -> RegionShape:
        """Continue `search` from the first shape to the next, while that gains."""
        for shape, larger_shape in pairwise(shapes):
            if not search.try_candidate(self.evaluate(larger_shape, search.best.hyperparameters)):
                return shape
            search.evaluate = partial(self.evaluate, larger_shape)
        return shapes[-1]


def search_hyperparameters(validator: Validator, row_count: int, thread_count: int) -> Tuning:
    config, task, svm, loss = validator.config, validator.task, validator.config.svm, validator.task.loss
    start, shapes = _make_start(validator, row_count), list_region_shapes(config, task.output_count, row_count)
    while len(shapes) > 1 and _estimate_work(shapes[1], row_count) <= config.search.free_work:
        del shapes[0]
    # The metric's training was this search already, unless float32 limited it or the anchors were not held out.
    is_limited = validator.metric.straight is not None or config.search.max_trained_c < start.C
    is_trained = svm.is_automatic and loss.is_least_squares and not is_limited and validator.holdout is None
    needs_epsilon = task.epsilon is None and loss.epsilon_fraction > 0
    if (
        (len(shapes) == 1 and is_trained)
        or (svm.is_fixed and svm.is_unscaled and not needs_epsilon)
        or not loss.has_target
    ):
        return Tuning(start, shapes[0])
    with open_thread_map(thread_count) as thread_map:
        if (evaluator := _Evaluator(validator, row_count, shapes[0], thread_map)).query_count < MIN_VALIDATION_ROWS:
            return Tuning(start, shapes[0])
        search = evaluator.start_search(shapes[0], start)
        if is_trained:
            search.try_changes(offset_fraction=0.0)
        else:
            if validator.base_models is not None:
                search.search_offset_fraction()
            search.search_kernels(svm.kernels if svm.is_learned else svm.kernels or _UNTRAINED_KERNELS)
        shape, is_straight = evaluator.search_shapes(search, shapes[: 1 if svm.penalty_strength else None]), False
        if validator.metric.straight and svm.is_automatic and loss.is_least_squares:
            straight = _Evaluator(
                replace(validator, metric=validator.metric.straight), row_count, shapes[0], thread_map
            )
            smooth_search = _search_smooth_kernel(straight, shapes[0], start)
            smooth_shape = straight.search_shapes(smooth_search, shapes)
            search.config = replace(search.config, min_score=0.0)  # the smoother model needs no significant gain
            if is_straight := search.try_candidate(smooth_search.best):
                search, shape = smooth_search, smooth_shape
        if not is_trained and not is_straight and shape != shapes[0]:
            search.search_scales()
    return Tuning(search.best.hyperparameters._replace(noise=search.best.noise), shape, is_straight)


def _search_smooth_kernel(evaluator: _Evaluator, shape: RegionShape, trained: Hyperparameters) -> Search:
    """Search the Gaussian kernel, which reaches a higher precision on noise-free data."""
    config, gamma = evaluator.validator.config.search, convert_width("rbf", measure_width(trained))
    search = evaluator.start_search(shape, Hyperparameters("rbf", gamma, config.precise_c, noise=trained.noise))
    for c_step, width_step in config.precise_steps:
        search.config = replace(search.config, c_step=c_step, width_step=width_step)
        search.search_scales()
    return search


def _estimate_work(shape: RegionShape, row_count: int) -> float:
    return -(-row_count // shape.size) * estimate_direct_work(min(shape.max_row_count, row_count))
