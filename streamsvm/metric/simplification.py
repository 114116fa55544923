"""Undoing the parts of a trained metric that gain nothing: they would cost time, space and smoothness."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from streamsvm._utils.threads import MapFunction
from streamsvm.config import MetricConfig
from streamsvm.metric.objective import MetricObjective, Parameters
from streamsvm.metric.training import TASKS_PER_STEP, MetricTrainer
from streamsvm.metric.warps import Warps

_STATISTICS_ROWS = 4096


def simplify_parameters(
    trainer: MetricTrainer, objective: MetricObjective, is_diagonal: bool, config: MetricConfig, thread_map: MapFunction
) -> Parameters:
    """A dropped column has a row of zeros in the matrix."""
    parameters = trainer.parameters
    batches = objective.draw_batches(parameters, config.check_batches, np.random.default_rng(0))
    if not batches:
        return parameters

    def compute_loss(candidate: Parameters) -> float:
        tasks = filter(None, (batches[start::TASKS_PER_STEP] for start in range(TASKS_PER_STEP)))
        return sum(
            errors.loss for errors in thread_map(partial(objective.compute_errors, candidate, trainer.noise), tasks)
        )

    loss, positions = compute_loss(parameters), objective.positions[:_STATISTICS_ROWS]

    def select_first(candidates: Iterable[Parameters]) -> Parameters:
        nonlocal loss
        for candidate in candidates:
            if (candidate_loss := compute_loss(candidate)) <= (1 + config.simplification_tolerance) * loss:
                loss = candidate_loss
                return candidate
        return parameters

    parameters = select_first([_replace_warps(parameters, trainer.initial.log_increments, positions)])
    coordinates = [parameters.warp_positions(objective.positions[batch.rows]) @ parameters.matrix for batch in batches]
    budgets = np.median([points.var(axis=0).sum() for points in coordinates]) * np.array(config.pruned_fractions)
    # Rare values count by their range, and not by their frequency.
    warped, ranges = parameters.warp_positions(positions), parameters.compute_increments().sum(axis=1)
    variances = np.maximum(warped.var(axis=0), np.square(ranges / 16))
    masks = _iter_kept_masks(variances * np.square(parameters.matrix).sum(axis=1), budgets)
    parameters = select_first(parameters._replace(matrix=parameters.matrix * mask[:, None]) for mask in masks)
    if is_diagonal:
        return parameters._replace(matrix=parameters.matrix[:, parameters.matrix.any(axis=0)])
    covariance = np.atleast_2d(np.cov(warped @ parameters.matrix, rowvar=False, ddof=0))
    covariance += parameters.matrix.T @ (parameters.matrix * (variances - warped.var(axis=0))[:, None])
    eigenvalues, axes = np.linalg.eigh(covariance)
    rank = np.count_nonzero(parameters.matrix.any(axis=1))
    parameters = parameters._replace(matrix=parameters.matrix @ axes[:, -rank:].astype(np.float32))
    masks = _iter_kept_masks(eigenvalues[-rank:], budgets)
    return select_first(parameters._replace(matrix=parameters.matrix.compress(mask, axis=1)) for mask in masks)


def straighten_warps(
    parameters: Parameters, warps: Warps, is_number: np.ndarray, objective: MetricObjective
) -> Parameters:
    """A column of few values keeps its warp, whose kinks lie between no rows."""
    is_changed = is_number & ~np.isnan(warps.knots[:, warps.knots.shape[1] // 2])
    straight = np.nan_to_num(np.log(np.diff(warps.knots)), nan=-np.inf)
    log_increments = np.where(is_changed[:, None], straight, parameters.log_increments).astype(np.float32)
    return _replace_warps(parameters, log_increments, objective.positions[:_STATISTICS_ROWS])


def _replace_warps(parameters: Parameters, log_increments: np.ndarray, positions: np.ndarray) -> Parameters:
    """Return warps of other shapes, at the trained spreads."""
    restored = parameters._replace(log_increments=log_increments)
    new_spreads, old_spreads = (one.warp_positions(positions).std(axis=0) + 1e-30 for one in (parameters, restored))
    return restored._replace(log_scales=restored.log_scales + np.log(new_spreads / old_spreads))


def _iter_kept_masks(variances: np.ndarray, budgets: np.ndarray) -> Iterator[np.ndarray]:
    """For each budget, drop the smallest variances whose sum is within it, and keep at least one."""
    order = np.argsort(variances)
    for count in dict.fromkeys(np.cumsum(variances[order[:-1]]).searchsorted(budgets, "right").tolist()):
        if count:
            yield np.isin(np.arange(len(variances)), order[count:])
