"""Fitting prediction intervals to held-out rows: a model of the local noise, and the residuals relative to it."""

import numpy as np

from streamsvm._utils.metrics import find_middle_level
from streamsvm._utils.weighted_statistics import compute_weighted_quantiles
from streamsvm.base_model.cross_fitting import assign_halves, cross_fit_trees
from streamsvm.config import FitConfig, IntervalConfig
from streamsvm.model.base_model import BaseModel, make_constant_base_model, sum_base_models
from streamsvm.model.intervals import IntervalModel, compute_residual_units, stack_noise_inputs
from streamsvm.model.target_scales import TargetScales
from streamsvm.preprocessing.sampling import Sample
from streamsvm.svm.losses.deviance import PoissonLoss
from streamsvm.svm.task import Task


def compute_residuals(
    task: Task, scales: TargetScales, y: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores that intervals are centred on, and the residuals in the units of `compute_residual_units`."""
    if task.target_count == 1:
        scores = scores[find_middle_level(task.levels)][None]
    means = np.maximum(task.loss.link.compute_means(scores), scales.encode_values(scales.minima)[:, None])
    return scores, (y - means) / compute_residual_units(task.loss, means)


def fit_intervals(
    rows: Sample,
    points: np.ndarray,
    scores: np.ndarray,
    supports: np.ndarray,
    is_reference: np.ndarray,
    is_latest: np.ndarray,
    scales: TargetScales,
    task: Task,
    fit_config: FitConfig,
    thread_count: int,
) -> IntervalModel:
    """All rows train the noise model. The quantiles are those of the reference rows, or of the latest after a drift."""
    config, y, weights = fit_config.intervals, rows.targets.T.astype(np.float64), rows.weights.astype(np.float64)
    scores, residuals = compute_residuals(task, scales, y, scores)
    inputs, halves = stack_noise_inputs(points, scores, supports), assign_halves(rows)
    noise_model, noise = _fit_noise_model(inputs, np.abs(residuals), weights, halves, config, thread_count)
    constant = np.broadcast_to(task.fit_link_constant(y, weights)[:, None], (task.output_count, len(weights)))
    deviations = np.abs(compute_residuals(task, scales, y, constant)[1])
    spreads = np.average(
        deviations.clip(max=np.quantile(deviations, config.error_clip_level, axis=1, keepdims=True)), 1, weights
    )
    min_support = float(np.quantile(supports, fit_config.combination.min_support_level).clip(0, 1))
    model = IntervalModel(noise_model, np.empty(0), spreads, min_support * fit_config.svm.is_stationary)
    residuals /= np.hypot(noise, model.compute_distance_scales(supports))
    coverage, is_latest = fit_config.update.coverage, is_latest & is_reference
    low, high = np.quantile(residuals[:, is_reference], [0.5 - coverage / 2, 0.5 + coverage / 2], axis=1, keepdims=True)
    is_covered = (low <= residuals) & (residuals <= high)
    if is_latest.sum() >= config.min_drift_rows and is_miscalibrated(
        is_covered[:, is_latest].mean(), is_latest.sum(), fit_config
    ):
        is_reference = is_latest
    count = min(int(is_reference.sum()), config.max_residuals)
    levels = np.arange(1, count + 1) / (count + 1)
    return model._replace(
        residuals=np.array(
            [compute_weighted_quantiles(row, weights[is_reference], levels) for row in residuals[:, is_reference]]
        )
    )


def is_miscalibrated(covered_fraction: float, row_count: float, config: FitConfig) -> bool:
    coverage = config.update.coverage
    return abs(covered_fraction - coverage) > config.update.max_score * np.sqrt(coverage * (1 - coverage) / row_count)


def _fit_noise_model(
    inputs: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    halves: np.ndarray,
    config: IntervalConfig,
    thread_count: int,
) -> tuple[BaseModel, np.ndarray]:
    """Also return each row's noise. The model is cross-fitted on the two halves, so no residual sets its own scale."""
    errors = errors.clip(max=np.quantile(errors, config.error_clip_level, axis=1, keepdims=True))
    units = np.maximum(np.average(errors, 1, weights), 1e-9)
    constant, noise = make_constant_base_model(np.log(units)), np.repeat(units[:, None], len(weights), axis=1)
    if 2 * np.bincount(halves, minlength=2).min() < config.min_noise_rows:
        return constant, noise
    task, y = (
        Task(PoissonLoss(), 0, (0.5,) * len(errors), len(errors)),
        np.maximum(errors / noise, config.min_error_fraction),
    )
    trees, scores = cross_fit_trees(inputs, y, weights, halves, task, config.boosting, thread_count)
    return sum_base_models([constant, trees], [1, 1]), noise * np.exp(scores)
