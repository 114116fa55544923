"""Combining the regions with the base model and calibrating the sum, on rows that neither was trained on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.metrics import find_middle_level
from streamsvm._utils.rows import N_FOLDS, VALIDATION_FOLD, cap_point_weights, hash_features
from streamsvm._utils.threads import MapFunction
from streamsvm.config import RegionConfig
from streamsvm.model.base_model import BaseModel, make_empty_base_model, sum_base_models
from streamsvm.model.combination import Combination, compute_log_probabilities
from streamsvm.model.intervals import NO_INTERVALS, IntervalModel
from streamsvm.partitioning.overlap import PartitionedRows, RegionLocator
from streamsvm.preprocessing.row_encoder import RowEncoder
from streamsvm.svm.gram import KernelCache
from streamsvm.svm.losses import LinkParameters
from streamsvm.svm.problem import FINE_SEARCH_GAP, Problem
from streamsvm.svm.task import RowBatch, Task
from streamsvm.tuning.base_model_selection import BaseEnsemble
from streamsvm.tuning.conformal import fit_intervals
from streamsvm.tuning.region_training import (
    MAX_DENSE_DIMENSIONS,
    RegionPlan,
    adapt_hyperparameters,
    compute_absent_score,
    fit_constant_expansion,
    is_constant,
)
from streamsvm.tuning.search import RegionMap
from streamsvm.tuning.stacking import Stack, Stacker, compute_total_shift, interpolate_stacks
from streamsvm.tuning.tuning_regions import append_validation_rows, order_regions_evenly, read_tuning_sample
from streamsvm.tuning.validation_score import compute_validation_score

_MAX_HELD_OUT_VALUES = 1 << 22
_MAX_REGIONS_PER_SOLVE = 16
_TARGET_VALIDATION_ROWS = 4000  # more regions are solved until they own this many of the user's validation rows
_ADAPTED_COST_RATIO = 4
_PROBABILITY_SCALE = 0.03  # of a class's prior: below it, a least-squares estimate is mostly noise
_MIN_GAIN = 2e-3  # as a fraction of the loss
_MIN_MINOR_GAIN = 5e-3  # of a base model that is far worse than the regions, and would slow every prediction
_FEW_MINORITY_ROWS = 40  # with so few, the statistic is far from its χ² distribution
_CHEAP_REGION_ROWS, _MAX_COST_FACTOR = 100_000, 5  # training more rows needs proportionally more evidence
_CLEAR_GAIN = 0.1
_MIN_CHI_SQUARED = 4.0
_MAX_BALANCING_CHI_SQUARED = 16.0
_MIN_BASE_WEIGHT = 0.2


class HeldOutRows(NamedTuple):
    """Rows, and the scores of their own regions as fitted without their fold."""

    points: np.ndarray
    target: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    region_scores: np.ndarray
    groups: np.ndarray  # the region, if most regions have no rows here, else a hash of the point

    @property
    def batch(self) -> RowBatch:
        return RowBatch(self.points, self.target, self.weights, self.folds, 0)


class Calibration(NamedTuple):
    combination: Combination
    base_model: BaseModel
    intervals: IntervalModel = NO_INTERVALS
    validation_score: float = np.nan


def score_held_out_rows(
    partitioned: PartitionedRows,
    task: Task,
    plan: RegionPlan,
    region_config: RegionConfig,
    region_count: int,
    fold_count: int,
    map_regions: RegionMap,
    validation_rows: dict[int, np.ndarray],
) -> HeldOutRows | None:
    """Return the user's `validation_rows`, or else the owned rows of the first folds in evenly spread regions.

    Return None if there are none.
    """
    layout = partitioned.layout
    locator = RegionLocator(layout, *region_config)
    region_values = region_config.region_size * fold_count / N_FOLDS * (layout.centroids.shape[1] + 16 * task.n_outputs)
    if plan.adapts_all or (
        plan.adapts_dense and task.count_features(layout.centroids.shape[1]) <= MAX_DENSE_DIMENSIONS
    ):
        region_count //= _ADAPTED_COST_RATIO
    max_count = max(1, min(_MAX_REGIONS_PER_SOLVE * region_count, int(_MAX_HELD_OUT_VALUES / region_values)))

    def iter_samples() -> Iterator[RowBatch]:
        """Constant regions cost no solve, so they do not count."""
        solve_count, missing_row_count = 0, _TARGET_VALIDATION_ROWS * bool(validation_rows)
        for region in list(validation_rows)[:max_count] or order_regions_evenly(
            layout, region_config.region_size, max_count
        ):
            sample = read_tuning_sample(partitioned, locator, region, task)
            yield append_validation_rows(sample, validation_rows[region], task) if validation_rows else sample
            solve_count += not is_constant(sample, task)
            missing_row_count -= len(validation_rows.get(region, ()))
            if solve_count >= region_count and missing_row_count <= 0:
                return

    def score_region(sample: RowBatch, kernel_cache: KernelCache) -> list[HeldOutRows]:
        problem, parts = None, []
        training = sample.select_rows(sample.folds != VALIDATION_FOLD) if validation_rows else sample
        if not is_constant(training, task) and sample.owned_count <= region_config.region_size:
            problem = Problem(sample, task)
            hyperparameters, _, _ = adapt_hyperparameters(problem, plan, kernel_cache)
        fit = None
        candidate_count = len(sample.target) if validation_rows else sample.owned_count
        for fold in [VALIDATION_FOLD] if validation_rows else range(fold_count):
            is_training = sample.folds != fold
            if not len(rows := np.flatnonzero(~is_training[:candidate_count])) or not is_training.any():
                continue
            scores = np.full((len(rows), task.n_outputs), compute_absent_score(task, len(sample.target)))
            if problem is None:
                constant, _ = fit_constant_expansion(sample.select_rows(is_training), task)
                scores[:, constant.outputs] = constant.intercepts
            else:
                fit = problem.fit(hyperparameters, kernel_cache, fold=fold, start=fit, search_gap=FINE_SEARCH_GAP)
                scores[:, problem.outputs] = fit.scores[:, rows].T * problem.scale
            parts.append(
                HeldOutRows(*sample.select_rows(rows)[:4], scores, hash_features(sample.features[rows]).astype(np.intp))
            )
        return parts

    parts_by_region = map_regions(score_region, iter_samples())
    is_sparse = 1 < len(parts_by_region) < len(locator) / 2
    parts = [
        part._replace(groups=np.full_like(part.groups, index)) if is_sparse else part
        for index, region_parts in enumerate(parts_by_region)
        for part in region_parts
    ]
    return HeldOutRows(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def evaluate_calibration(
    calibration: Calibration,
    held_out: HeldOutRows,
    scores: np.ndarray,
    task: Task,
    row_encoder: RowEncoder,
    thread_map: MapFunction,
) -> Calibration:
    """Add the intervals and the validation score, from the combined `scores` of the held-out rows."""
    return calibration._replace(
        intervals=_fit_held_out_intervals(held_out, scores, task, thread_map),
        validation_score=compute_validation_score(held_out.batch, scores, task, row_encoder),
    )


def _fit_held_out_intervals(
    held_out: HeldOutRows, scores: np.ndarray, task: Task, thread_map: MapFunction
) -> IntervalModel:
    if task.n_classes or task.target_count > 1:
        return NO_INTERVALS
    predictions = task.loss.link.compute_means(scores[:, find_middle_level(task.levels)])
    return fit_intervals(held_out.points, held_out.target, held_out.weights, predictions, held_out.groups, thread_map)


def make_default_combination(task: Task, class_priors: np.ndarray) -> Combination:
    """Return the combination that is used where no rows can be held out."""
    intercepts = np.zeros(task.n_outputs)
    if task.is_unscaled:
        return Combination(1.0, 0.0, np.empty(0), intercepts)
    if task.loss.estimates_probabilities:
        return Combination(0.0, 1.0, _PROBABILITY_SCALE * np.maximum(class_priors, 1e-9), intercepts)
    return Combination(task.loss.initial_calibration_slope, 0.0, np.empty(0), intercepts)


def calibrate_predictions(
    held_out: HeldOutRows,
    ensemble: BaseEnsemble | None,
    default: Combination,
    task: Task,
    parameters: LinkParameters,
    may_drop_regions: bool,
    distinct_count: int,
    duplicate_tolerance: float,
    row_encoder: RowEncoder,
    thread_map: MapFunction,
) -> Calibration:
    """Fit the combination, and keep the regions and the base model each only if it adds to the other."""
    loss, scores = task.loss, held_out.region_scores
    has_log_term = bool(default.log_probability_weight)
    log_scores = compute_log_probabilities(scores, default.probability_scales) if has_log_term else 0 * scores
    base_scores = (
        ensemble.compute_held_out_scores(held_out.points, held_out.folds, thread_map) if ensemble else 0 * scores
    )
    codes = held_out.target if task.n_classes else None
    weights = cap_point_weights(held_out.weights, held_out.points, codes)
    y = loss.encode_link_targets(held_out.target, task.n_classes).astype(np.float64)
    stacker = Stacker(np.array([scores, log_scores, base_scores]), y, weights / weights.mean(), loss, parameters)

    start = Stack(np.array([default.region_weight, default.log_probability_weight, 0.0]), default.intercepts)
    reference_means = None if task.n_classes else loss.compute_link_means(scores)
    stack = regions_alone = stacker.fit_stack([start], np.array([True, has_log_term, False]), reference_means)
    base_model, base_intercepts = make_empty_base_model(task.n_outputs), 0.0
    if ensemble:
        base_alone = Stack(np.array([0.0, 0.0, 1.0]), default.intercepts)
        average = interpolate_stacks(regions_alone, base_alone, 0.5)
        if task.n_classes or stacker.measure_gain(base_alone, regions_alone)[0]:
            reference_means = loss.compute_link_means(base_scores)
        is_free = np.array([True, has_log_term, True])
        stack = stacker.fit_stack([average, base_alone, regions_alone], is_free, reference_means)
        if not task.n_classes and reference_means is not None and not loss.link.is_multiplicative:
            # Both predictors and the constant are unbiased, and so is their average, whichever regions were sampled.
            average = Stack(stack.weights, (1 - stack.weights.sum()) * ensemble.constant)
            stack = stacker.anchor_totals(stack, loss.link.compute_means(stacker.compute_scores(average)))
        gains = [stacker.measure_gain(stack, alone) for alone in (regions_alone, base_alone)]
        stack, remaining = stacker.credit_averaging(stack, base_alone, ensemble.averaging_gain)
        gains[1] = gains[1][0] * remaining, gains[1][1] * remaining
        logger.info("Gain and χ² on %d held-out rows, of the base model: %s; of the regions: %s", len(y), *gains)
        minority_count = len(y) - np.bincount(codes.astype(np.intp)).max() if codes is not None else len(y)
        min_statistic = _MIN_CHI_SQUARED * (1 + _FEW_MINORITY_ROWS / max(minority_count, 1))
        min_statistic *= np.clip(distinct_count / _CHEAP_REGION_ROWS, 1, _MAX_COST_FACTOR)
        advantage, statistic = stacker.measure_gain(regions_alone, base_alone)
        are_regions_clearly_better = advantage > _CLEAR_GAIN and statistic > 2 * _MIN_CHI_SQUARED
        is_base_negligible = gains[0][0] < _MIN_GAIN and stack.weights[2] < _MIN_BASE_WEIGHT
        # The regions are still to be trained, so they have to prove their gain. The base model is fitted already.
        if may_drop_regions and (gains[1][0] <= _MIN_GAIN or gains[1][1] <= min_statistic):
            stack = base_alone
        elif is_base_negligible or (are_regions_clearly_better and gains[0][0] < _MIN_MINOR_GAIN):
            stack = regions_alone
        if (
            duplicate_tolerance and reference_means is not None
        ):  # regions memorise repeated rows, which held-out rows cannot show
            stack = stacker.approach_stack(stack, regions_alone, duplicate_tolerance)
            stack = stacker.anchor_totals(stack, reference_means)
        if loss.link.is_multiplicative:  # the base model has the total of far more rows than these
            base_means = loss.link.compute_means(base_scores)
            shift = compute_total_shift(loss, stacker.compute_scores(stack), base_means, held_out.weights)
            balanced = stack._replace(intercepts=stack.intercepts + shift)
            stack = balanced if stacker.measure_gain(stack, balanced)[1] < _MAX_BALANCING_CHI_SQUARED else stack
        member_weight = stack.weights[2] / len(ensemble.members)
        base_model = sum_base_models(ensemble.members, [member_weight] * len(ensemble.members), task.n_outputs)
        base_intercepts = stack.weights[2] * (ensemble.intercepts + stack.weights[2] * ensemble.averaging_shift)
    logger.info("Selected the weights %s for the regions, their log probabilities and the base model", stack.weights)
    region_weight, log_probability_weight, _ = stack.weights.tolist()
    calibration = Calibration(
        Combination(
            region_weight, log_probability_weight, default.probability_scales, stack.intercepts + base_intercepts
        ),
        base_model,
    )
    calibration = evaluate_calibration(
        calibration, held_out, stacker.compute_scores(stack), task, row_encoder, thread_map
    )
    fraction = stacker.estimate_averaging_fraction(stack, ensemble.averaging_gain if ensemble else 0.0)
    residuals = calibration.intervals.residuals * (1 - fraction) ** 0.5
    return calibration._replace(intervals=calibration.intervals._replace(residuals=residuals))
