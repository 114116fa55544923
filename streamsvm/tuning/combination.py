"""Fitting the combination of the regions and the base models to held-out rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streamsvm._utils.logs import logger
from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.config import FitConfig
from streamsvm.model.combination import Combination, compute_log_probabilities, make_linear_combination
from streamsvm.svm.task import Task
from streamsvm.tuning.out_of_fold import OutOfFoldScores
from streamsvm.validation.comparison import is_improvement
from streamsvm.validation.stacking import Stack, Stacker, match_totals


class Calibration(NamedTuple):
    combination: Combination
    far_fraction: float = 0.0  # where the regions are dropped: the far model's part in the base model


def make_uncalibrated_combination(task: Task, is_unscaled: bool) -> Combination:
    return make_linear_combination(task.output_count, 0.0, 1.0 if is_unscaled else task.loss.initial_calibration_slope)


def combine_scores(calibration: Calibration, scores: OutOfFoldScores) -> np.ndarray:
    combination, fraction = calibration
    near = combination.compute_near_scores(scores.local, (1 - fraction) * scores.base + fraction * scores.far)
    return (
        scores.far + combination.compute_gate(scores.supports) * (near - scores.far) if combination.gate.size else near
    )


def fit_combination(
    scores: OutOfFoldScores,
    offset_fraction: float,
    has_base_model: bool,
    has_groups: bool,
    task: Task,
    config: FitConfig,
) -> Calibration:
    """Where the regions gain too little to repay their work, the base models predict alone."""
    combination = _fit_near_stack(scores, has_base_model, task, config)._replace(offset_fraction=offset_fraction)
    if not has_base_model:
        return Calibration(combination)
    y, weights = scores.rows.targets.T, scores.rows.weights.astype(np.float64)
    for is_kind in (scores.is_far, ~scores.is_far):  # near rows and far rows count equally
        weights[is_kind] /= np.abs(weights[is_kind]).sum()
    stacker = Stacker(
        task, config.combination, (scores.base - scores.far)[None], y, weights, scores.far, fits_intercepts=False
    )
    no_intercepts, base_alone = (
        np.zeros(task.output_count),
        Calibration(make_linear_combination(task.output_count, 1.0, 0.0)),
    )
    knots, values = _place_gate_knots(scores, config)
    if scores.is_far.any():
        base_alone = base_alone._replace(
            far_fraction=1 - min(stacker.fit_stack([Stack(np.ones(1), no_intercepts)]).weights[0], 1.0)
        )
        ramps = np.array(
            [np.interp(scores.supports, knots[index : index + 2], [0, 1]) for index in range(len(knots) - 1)]
        )
        stacker.inputs = ramps[:, None] * (combination.compute_near_scores(scores.local, scores.base) - scores.far)
        steps = stacker.fit_stack([Stack(weights, no_intercepts) for weights in np.eye(len(ramps))]).weights
        values = np.append(0, np.cumsum(steps)).clip(max=1)
    combined = Calibration(combination._replace(gate=np.array([knots, values])))
    link_loss = task.make_link_loss(y - combine_scores(combined, scores))
    losses, base_losses = (
        weights * link_loss.compute_losses(y, combine_scores(one, scores)) for one in (combined, base_alone)
    )
    logger.info(
        "The regions lower the held-out loss by %.2f%%, with %s",
        100 - 100 * losses.sum() / (base_losses.sum() or 1),
        combined,
    )
    search = replace(
        config.search, work_penalty=config.search.min_region_gain, min_score=config.search.min_region_score
    )
    is_kept = combination.uses_regions and (config.requires_regions or is_improvement(losses, base_losses, 2.0, search))
    if has_groups and not config.requires_regions:  # a group's rows gain together, so only folds are independent
        fold_losses, fold_base_losses = (_sum_folds(one, scores.rows.folds) for one in (losses, base_losses))
        is_kept &= is_improvement(fold_losses, fold_base_losses, 1.0, search)
    return combined if is_kept else base_alone


def _sum_folds(losses: np.ndarray, folds: np.ndarray) -> np.ndarray:
    return np.bincount(folds, losses)[np.unique(folds)]


def _fit_near_stack(scores: OutOfFoldScores, has_base_model: bool, task: Task, config: FitConfig) -> Combination:
    rows, is_near = scores.rows.select_rows(~scores.is_far), ~scores.is_far
    y, weights, base, local = (
        rows.targets.T,
        rows.weights.astype(np.float64),
        scores.base[:, is_near],
        scores.local[:, is_near],
    )
    constant, scales = task.fit_link_constant(y, weights), np.empty(0)
    inputs, slope = [base, local], task.loss.initial_calibration_slope
    starts = [(0.0, slope, 0.0)]
    if task.class_count and task.loss.is_least_squares:
        totals = np.bincount(y[0].astype(np.intp), weights, task.class_count).clip(min=0) + np.abs(weights).mean()
        scales = config.combination.probability_scale * np.minimum(totals / totals.sum(), 1 / task.class_count)
        inputs, starts = [base, local, compute_log_probabilities(local, scales)], [(0.0, 0.0, 1.0)]
    starts = [(1.0, 0.0, 0.0)] * (has_base_model and not config.requires_regions) + starts
    stacks = [Stack(np.array(start[: len(inputs)]), np.zeros(len(constant))) for start in starts]
    stacker = Stacker(task, config.combination, np.array(inputs), y, weights)
    stack = stacker.fit_stack(stacks)
    if task.loss.estimates_mean:
        # The base model has seen more rows, so its totals are the better reference as far as it agrees with these.
        near, targets = stacker.compute_scores(stack), task.expand_targets(y)
        expected, reference = task.compute_predictions(near), task.compute_predictions(base)
        noise, disagreement = (np.square(array - expected) @ np.square(weights) for array in (targets, reference))
        fraction = has_base_model * noise / (noise + disagreement + 1e-300)
        totals = (1 - fraction) * (targets @ weights) + fraction * (reference @ weights)
        stack = stack._replace(
            intercepts=stack.intercepts + match_totals(task, near, weights, totals, config.combination)
        )
    base_weight, region_weight, log_weight = np.pad(stack.weights, (0, 3 - len(inputs))).tolist()
    return Combination(
        0.0, base_weight * has_base_model, region_weight, log_weight, scales, stack.intercepts, np.empty((2, 0))
    )


def _place_gate_knots(scores: OutOfFoldScores, fit_config: FitConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots, and the values of a gate that fades only below the supports of the near rows."""
    config, near, far = fit_config.combination, scores.supports[~scores.is_far], scores.supports[scores.is_far]
    knots = [0.0, max(min(np.quantile(near, config.min_support_level), config.max_fading_support), 1e-12)]
    if len(far):
        weights = np.append(np.full(len(near), 1 / len(near)), np.full(len(far), 1 / len(far)))
        knots += compute_weighted_quantiles(np.append(near, far), weights, config.gate_levels).clip(min=1e-12).tolist()
    return (distinct := np.unique(knots)), (distinct > 0).astype(np.float64)
